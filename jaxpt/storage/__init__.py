"""What a run keeps on disk or in a bucket: its folder, its checkpoints and its lease."""
