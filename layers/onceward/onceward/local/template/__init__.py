"""Turns a SAM template, or a single handler, into a blueprint: a stack as plain data.

It also holds the evaluator for CloudFormation's functions, which `onceward check` shares.
It may use `local.names` and `local.isolation`, but not moto, the services or the runtime.
"""
