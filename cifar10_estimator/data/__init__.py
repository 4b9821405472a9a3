"""Raw formats, records, augmentation and batches."""
