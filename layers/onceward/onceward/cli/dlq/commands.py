"""`onceward dlq`: list, show, redrive and discard dead letters."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli.common.options import Json
from onceward.cli.common.output import (
    CliError,
    count,
    note,
    print_json,
    print_table,
    say,
    timestamp,
)
from onceward.cli.deployed.options import (
    Consumer,
    DryRun,
    Endpoint,
    Profile,
    Region,
    Stack,
    connect,
)

Ids = Annotated[
    list[str] | None,
    typer.Option("--id", metavar="ID", help="Only this message. Repeat it for several."),
]
Reason = Annotated[
    str | None,
    typer.Option("--reason", metavar="TEXT", help="Only those whose reason contains this."),
]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


def list_letters(
    consumer: Consumer = None,
    stack: Stack = None,
    reason: Reason = None,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="Rows for each reason. JSON has them all.")
    ] = 20,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """List dead letters by reason, and whether their effects have committed."""
    from onceward.cli.dlq.selection import Selection

    selection = Selection(
        connect(stack, consumer, profile, region, endpoint_url), consumer, reason=reason
    )
    with selection.pages("Reading") as pages:
        letters = [letter.summary() for page in pages for letter in page.chosen]
    groups: dict[tuple[str | None, str], list[dict[str, Any]]] = defaultdict(list)
    for letter in letters:
        groups[letter["consumer"], letter["reason"]].append(letter)
    if as_json:
        reasons = [
            {"consumer": name, "reason": why, "count": len(members)}
            for (name, why), members in groups.items()
        ]
        unread = sum(selection.unread.values())
        print_json({"reasons": reasons, "dead_letters": letters, "unread": unread})
    else:
        for (name, why), members in sorted(groups.items(), key=lambda group: -len(group[1])):
            _print_group(name or "unknown queue", why, members, limit)
        say(f"{count(len(letters), 'dead letter')}{' read' if selection.unread else ''}.")
    selection.report()


def _print_group(consumer: str, reason: str, letters: list[dict[str, Any]], limit: int) -> None:
    tally = Counter(letter["committed"] for letter in letters)
    committed = ", ".join(f"{number:,} {answer}" for answer, number in tally.most_common())
    say(f"{consumer}: {reason}")
    say(f"{count(len(letters), 'message')}; effects committed: {committed}")
    rows = []
    for letter in letters[:limit]:
        failure = letter["failure"] or {}
        row = [letter["id"], letter["sent_at"], letter["group"], failure.get("where")]
        calls = f"; it has made {count(n, 'call')}" if (n := letter["calls_made"]) else ""
        rows.append([*row, f"{letter['committed']}: {letter['committed_why']}{calls}"])
    if rows:
        print_table(["id", "sent", "group", "raised at", "committed"], rows)
        if len(letters) > limit:
            say(f"... and {len(letters) - limit:,} more (see --limit)")
    say()


def show(
    words: Annotated[list[str], typer.Argument(metavar="[CONSUMER] ID")],
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Show one dead letter: its failure record, calls, attributes and body."""
    from onceward.cli.dlq.selection import Selection

    if len(words) > 2:
        raise CliError("give one message id, after the consumer if you name it")
    consumer = words[0] if len(words) == 2 else None
    selection = Selection(
        connect(stack, consumer, profile, region, endpoint_url), consumer, words[-1:]
    )
    with selection.pages("Searching") as pages:
        letters = [letter.with_content() for page in pages for letter in page.chosen]
    if not selection.report():
        raise typer.Exit(1)
    if as_json:
        print_json(letters[0])
    else:
        _print_letter(letters[0])


def _print_letter(letter: dict[str, Any]) -> None:
    facts = {
        "Id": letter["id"],
        "Consumer": letter["consumer"],
        "Sent": letter["sent_at"],
        "Group": letter["group"],
        "Reason": letter["reason"],
    }
    if failure := letter["failure"]:
        when = timestamp(failure["time"])
        facts["Outcome"] = f"{failure['outcome']} on receive {failure['attempt']}, at {when}"
        facts["Raised at"] = failure["where"]
        facts["Receipt id"] = ", ".join(failure["receipts"])
    facts["Committed"] = f"{letter['committed']}: {letter['committed_why']}"
    for name, value in facts.items():
        if value:
            say(f"{name:<12}{value}")
    for call in letter["calls"]:
        result = "result stored" if call["has_result"] else "no result stored: ask the provider"
        key = f"provider key {call['provider_key']}"
        say(f"{'Call':<12}{call['name']}: {call['state']}, {key}, {result}")
    for name, value in letter["attributes"].items():
        say(f"{'Attribute':<12}{name} = {value.get('StringValue', value.get('BinaryValue'))}")
    say()
    for line in letter["body"].split("\n"):
        say(line)


def redrive(
    consumer: Consumer = None,
    stack: Stack = None,
    everything: Everything = False,
    ids: Ids = None,
    reason: Reason = None,
    calls: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]kept|undone",
            help="kept: its calls stand as they were made. undone: you have reversed them.",
        ),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="At most this many messages a second.")
    ] = None,
    dry_run: DryRun = False,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Send dead letters back to their queue: all, or by id or reason."""
    from onceward.cli.dlq.redrive import Redrive
    from onceward.cli.dlq.selection import Selection

    _refuse_both(everything, ids, reason)
    if rate is not None and not rate >= 0.01:
        raise CliError("--rate must be at least 0.01")
    if calls and not ids:
        raise CliError("--calls needs --id, so that it covers only letters that you have looked at")
    job = Redrive(dry_run, rate, _decisions(calls or []))
    selection = Selection(
        connect(stack, consumer, profile, region, endpoint_url), consumer, ids, reason
    )
    job.run(selection)
    if as_json:
        unread = sum(selection.unread.values())
        done = {"redriven": job.moved, "calls": job.settled}
        print_json({"dry_run": dry_run, **done, "left": job.left, "unread": unread})
    else:
        for call in job.settled:
            verb = "would be" if dry_run else "is now"
            say(f"The call {call['name']} ({call['provider_key']}) {verb} {call['state']}.")
        say(f"{'Would redrive' if dry_run else 'Redrove'} {count(len(job.moved), 'message')}.")
    # A FIFO queue shows the rest of a group only once its first messages are deleted. A dry run
    # deletes nothing, so unread messages do not count against it.
    complete = selection.report() or (dry_run and not selection.missing)
    _finish(job.left, complete)


def discard(
    consumer: Consumer = None,
    stack: Stack = None,
    everything: Everything = False,
    ids: Ids = None,
    reason: Reason = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append them here, not to discarded-TIME.jsonl."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Save dead letters to a file, then delete them."""
    from onceward.cli.dlq.discard import Consent, remove
    from onceward.cli.dlq.selection import Selection

    _refuse_both(everything, ids, reason)
    if not everything and not ids and reason is None:
        raise CliError("say which to discard: --id, --reason or --all")
    path = save or Path(time.strftime("discarded-%Y%m%dT%H%M%SZ.jsonl", time.gmtime()))
    selection = Selection(
        connect(stack, consumer, profile, region, endpoint_url), consumer, ids, reason
    )
    consent = None if yes else Consent.survey(selection, everything)
    if consent and consent.ids:
        for why, number in consent.reasons.most_common():
            note(f"{number:>7,}  {why}")
        if consent.hidden:
            note(f"{consent.hidden:>7,}  more, behind those in the same FIFO groups")
        total = count(len(consent.ids) + consent.hidden, "message")
        note(f"Save {total} to {path} and delete from SQS? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            note("Nothing was discarded. In a script, give --yes.")
            raise typer.Exit(1)
    removed, left = remove(selection, path, consent)
    if as_json:
        saved, unread = path if path.exists() else None, sum(selection.unread.values())
        print_json({"discarded": removed, "saved_to": saved, "left": left, "unread": unread})
    else:
        say(f"Discarded {count(len(removed), 'message')}{f', saved in {path}' if removed else ''}.")
    _finish(left, selection.report())


def _decisions(words: list[str]) -> dict[str, str]:
    from onceward._dynamodb.made_calls import DECISIONS

    decisions: dict[str, str] = {}
    for word in words:
        name, equals, state = word.rpartition("=")
        if state not in DECISIONS or (equals and not name):
            raise CliError(f"--calls takes kept, undone, NAME=kept or NAME=undone, not {word!r}")
        if decisions.setdefault(name, state) != state:
            raise CliError("--calls says both kept and undone of the same calls")
    return decisions


def _refuse_both(everything: bool, ids: list[str] | None, reason: str | None) -> None:
    if everything and (ids or reason is not None):
        raise CliError("--all does not go with --id or --reason")


def _finish(left: dict[str, str], complete: bool) -> None:
    examples = {why: message_id for message_id, why in reversed(left.items())}
    for why, number in Counter(left.values()).items():
        note(f"Left {count(number, 'message')} (first {examples[why]}): {why}.")
    if left or not complete:
        raise typer.Exit(1)
