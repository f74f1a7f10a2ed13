"""Pictures of slices, for `asyncslice preview` and `SliceDataset.preview`."""
