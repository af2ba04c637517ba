"""The weight store at `trainer.weights_url`, which needs no shared disk. docs/weights.md describes its format.

The trainer writes each publication to a local folder, and `uploader.py` sends what has changed. On an agent worker's
machine, `downloader.py` builds the same folder again. Both work on the bytes of files, and know nothing of tensors.
"""
