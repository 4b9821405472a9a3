"""gs:// and s3:// paths. The rest of the pipeline works on local copies of them."""

SCHEMES = ("gs://", "s3://")


def is_bucket(path: object) -> bool:
    return str(path).startswith(SCHEMES)
