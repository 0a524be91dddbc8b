"""Every change that the local stack makes to moto's internals.

Each patch has a test in tests/local/services/test_moto_patches.py that shows the fault in plain
moto. When such a test fails after an upgrade, moto has fixed the fault: remove the patch.
This package may use the small modules at the top of `local`, but not the rest of `services`.
"""
