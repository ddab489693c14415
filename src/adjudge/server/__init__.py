"""HTTP servers: the System One API of `adjudge serve`, and the ledger viewer of `adjudge view`."""
