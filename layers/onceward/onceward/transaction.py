"""What a handler on DynamoDB can do. It stages effects, and cannot commit them."""

from onceward._stores.dynamodb.staging.base_transaction import BaseTransaction
from onceward._stores.dynamodb.staging.transaction import AsyncTransaction, Transaction

__all__ = ["AsyncTransaction", "BaseTransaction", "Transaction"]
