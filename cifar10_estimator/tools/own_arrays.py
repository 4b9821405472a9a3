"""Training on a program's own arrays. They are packed into the job, so that it can be resumed and scored as any is."""

import contextlib
import dataclasses
import hashlib
import shutil
from collections.abc import Iterator, Mapping

from cifar10_estimator.config.choices import OWN_ARRAYS
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.converting.convert import Conversion, convert
from cifar10_estimator.data.sources.pictures import Labelled, source_of
from cifar10_estimator.data.sources.source import ReadOptions
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs.directory import JobDirectory


@contextlib.contextmanager
def packed(config: Config, subsets: Mapping[str, Labelled]) -> Iterator[Config]:
    """Yields the config that trains on them. Other arrays get another folder, so they never replace a job's own."""
    if not config.job_dir:
        raise UserError("There is nowhere to save the run; set job_dir.")
    if config.synthetic or config.data_dir != Config.data_dir:
        raise UserError("The config names other data than these images; drop its data_dir or synthetic.")
    job_dir = JobDirectory(config.job_dir)
    job_dir.refuse_anothers()
    source = source_of(subsets, ReadOptions(config))
    index = source.index
    contents = index.names, index.fingerprint(), index.subsets.tolist()
    name = f"arrays-{hashlib.sha256(ascii(contents).encode()).hexdigest()[:12]}"
    data_dir = f"{config.job_dir}/{name}"
    conversion = Conversion(OWN_ARRAYS, source, config, keeps_size=source.is_encoded, keeps_existing=True)
    was_there = (job_dir / name).exists()
    convert(conversion, data_dir)
    try:
        yield dataclasses.replace(config, data_dir=data_dir)
    except UserError:
        if not was_there and not (job_dir.is_ours and job_dir.settings()[0].data_dir.endswith(name)):
            shutil.rmtree(job_dir / name, ignore_errors=True)  # the run was refused
        raise
