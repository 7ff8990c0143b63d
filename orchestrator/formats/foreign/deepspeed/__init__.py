"""DeepSpeed's own checkpoints: ZeRO, pipelines, experts and the universal layout."""
