"""`ShardedBuffer`: a handle (buffer, outbox) calls actors (shard, ledger), and draws by a race among them."""
