"""The Files and Batch API. The leading manager keeps and runs batches, as a client of dispatch."""
