"""Answer caches, output files, SQLite connections and fork-safe resources."""
