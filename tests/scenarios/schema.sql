CREATE TABLE items (
    pk text COLLATE "C" PRIMARY KEY,
    n numeric,
    ids jsonb,
    fields jsonb NOT NULL DEFAULT '{}'
);
