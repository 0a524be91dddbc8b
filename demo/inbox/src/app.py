"""Two consumers of messages that are not your own JSON: S3 notifications and plain text."""

import os
from urllib.parse import unquote_plus

from aws_lambda_powertools.utilities.parser.models import S3RecordModel

from onceward import Consumer, Table, Transaction

inbox = Table(os.environ["INBOX_TABLE"], key="id")
uploads = Consumer("uploads")
notes = Consumer("notes")


# It runs for each record of a notification. The sequencer tells two writes to one key apart.
@uploads.handler(key="[s3.bucket.name, s3.object.key, s3.object.sequencer]")
def count_upload(record: S3RecordModel, tx: Transaction) -> None:
    bucket, upload = record.s3.bucket.name, record.s3.object
    assert upload is not None  # only Intelligent-Tiering's events have none
    size = int(upload.size or 0)
    tx.add(inbox[bucket], "uploads", 1, create=True)
    tx.add(inbox[bucket], "bytes", size, create=True)
    # S3 encodes the keys in its notifications: "january rent.pdf" arrives as "january+rent.pdf".
    tx.add(inbox[f"{bucket}/{unquote_plus(upload.key)}"], "uploads", 1, create=True)


# Text has no field to key on, so the sender puts the key in a message attribute.
@notes.handler(key="attribute('note-id')")
def count_words(text: str, tx: Transaction) -> None:
    tx.add(inbox["notes"], "words", len(text.split()), create=True)
