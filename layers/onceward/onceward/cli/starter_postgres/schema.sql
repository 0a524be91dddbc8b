-- The application's own tables. Local runs and tests load this file into an empty database.

CREATE TABLE accounts (
    account_id text PRIMARY KEY,
    balance bigint NOT NULL CHECK (balance >= 0)
);

-- A declined transfer may name an account that does not exist, so there are no foreign keys.
CREATE TABLE transfers (
    transfer_id text PRIMARY KEY,
    source text NOT NULL,
    target text NOT NULL,
    cents bigint NOT NULL CHECK (cents > 0),
    status text NOT NULL CHECK (status IN ('posted', 'declined')),
    reason text
);
