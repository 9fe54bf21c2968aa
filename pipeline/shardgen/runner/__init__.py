"""One worker: joins storage, preparation and an engine, and reports through events."""
