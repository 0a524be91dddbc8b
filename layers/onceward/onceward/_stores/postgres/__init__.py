"""The store on PostgreSQL. Each message has a transaction of its own, which inserts its receipt.

Most of a transaction's time goes in waiting, for round trips and for the log's flush. So whatever
a handler does not need an answer to is put off and sent together (`script`), a batch's transactions
follow each other down one connection with no wait between them (`wire`), and with `flush="batch"`
they share the flush that comes before any is acknowledged (`session`).

The rules that decide whether a transaction may commit run in the server, in `schema.sql`.
"""
