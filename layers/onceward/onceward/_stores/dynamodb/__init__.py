"""The store on DynamoDB. It has no open transaction, so effects are staged as plans.

A plan is right whenever its guards hold, whatever became of the other messages in its batch. So
what a handler sees is only a forecast, plans can be merged or split freely, and nothing has to
track who saw what. If a guard fails, the handler runs again.
"""
