"""The engine, which plans, deduplicates, caches, schedules and records the requests of every front end."""
