"""The closed set of warnings. Each gives what was seen, and a next step."""

import re
from dataclasses import dataclass
from functools import partial

import humanize

size = partial(humanize.naturalsize, binary=True, format="%.4g")

_KEEPS_OWN_SETTINGS = "The loader keeps your own number of workers, as {reason}."
WARNINGS = {
    # Changes to what the model learns, all of them asked for.
    "batch-size-changed": (
        "The batch size went from {old} to {new}, which affects learning. "
        "Review the learning rate, or give batch_size and sampling a single value each."
    ),
    "sampling-changed": (
        "Sampling went from {old} to {new}: {effect}. "
        "Check your accuracy, or give sampling a single value."
    ),
    # Datasets that workers would get wrong.
    "unsharded-stream": (
        "The IterableDataset does not shard (split itself among workers): {evidence}. Samples "
        "could repeat, so it gets at most {limit}. Split it by get_worker_info() to use more."
    ),
    "few-shards": (
        "The IterableDataset has {shards} shards, so more than {shards} workers would sit idle. "
        "Write more shards to use more."
    ),
    "stream-drops-last": (
        "With drop_last, each worker of an IterableDataset drops its own last batch, so more than "
        "{limit} would lose more samples. Pass drop_last=False to try more workers."
    ),
    "stream-batch-count": (
        "Other workers would change the IterableDataset's number of batches: {cause}. The loader "
        "gets at most {limit}. {fix}."
    ),
    "stream-cut": (
        "The stream uses {cut}(), which each worker applies to its own shards, so other workers "
        "would give other samples. The loader keeps {limit}. Split the data by its files, or "
        "before to_iterable_dataset()."
    ),
    "module-state": (
        "Loading reads {path}, which differs in a worker that is not forked. The loader keeps "
        "{limit}. Store the value on the dataset object."
    ),
    "step-writes-data": (
        "The step changes {path}, which the loader reads, so batches that workers load ahead would "
        "be stale. The loader keeps {limit}. Move the work that needs it into the step."
    ),
    "own-settings": _KEEPS_OWN_SETTINGS,
    "stale-batches": _KEEPS_OWN_SETTINGS,
    "carried-state": (
        "Reading changes {path}, and later samples depend on it, but each worker starts from a "
        "copy in every epoch. The loader keeps {limit}. Set it from the training loop, as with a "
        "set_epoch(epoch) method."
    ),
    "dormant-init": (
        "worker_init_fn runs only in workers, and it {effect}. The loader keeps {limit}. {fix}."
    ),
    "checkpointed-loader": (
        "A {kind}'s checkpoint resumes only with the worker count that saved it, and tuning again "
        "may pick another. Tune once with result.save('speedtune.yaml'), and on each restart use "
        "speedtune.load('speedtune.yaml').loader(...)."
    ),
    "checkpointed-data": _KEEPS_OWN_SETTINGS,
    "shared-handle": (
        "{handle} is open before workers fork, and {evidence}. The loader gets at most {limit}. "
        "Open it on first use inside __getitem__, or in worker_init_fn. If your script reads a "
        "sample itself, set the handle back to None afterwards."
    ),
    "reading-changes-source": (
        "Your settings stay, since tuning reads samples of its own, and reading would {act}."
    ),
    "buffered-writes": (
        "Reading writes to {path}, and a worker would lose what is left in that file's buffer. The "
        "loader keeps {limit}. Call {path}.flush() after each write."
    ),
    "hidden-generator": (
        "The {part} draws from a generator, or has other state, that is copied into every worker, "
        "so its results would repeat across workers and epochs. The loader keeps {limit}. Draw "
        "from torch's, NumPy's or Python's global generator, or {fix}."
    ),
    "own-generator": (
        "Each worker gets a copy of {path}, and would repeat its random numbers across workers and "
        "epochs. The loader gets at most {limit}. Draw from torch's, NumPy's or Python's global "
        "generator, or give the loader worker_init_fn=reseed, with `def reseed(_): {line}`."
    ),
    "not-reproducible": (
        "reproducible can't hold here, since {cause}. To repeat a run, keep to the same settings, "
        "and leave fetch_threads and in_order out."
    ),
    "own-cache": (
        "Repeat reads are {factor:.0f}x faster, but only in the same process, and that cache dies "
        "with each worker. The loader gets at most {limit}. Pass persistent_workers=True, or fill "
        "the cache before training."
    ),
    "sample-cache-off": (
        "Sample {index} is no longer what the sample cache kept, so it turned itself off, and some "
        "samples before it may have been stale. The data changes, or draws random numbers in a way "
        "that can't be seen. Leave sample_cache out."
    ),
    "no-kernels": (
        "The image kernels for fuse_transforms could not be made: {problem}. The transforms run as "
        "they are. Mend that for faster loading, or set fuse_transforms to false."
    ),
    "kernel-differs": (
        "A spot check found that speedtune's {operation} differs from its library's, so this "
        "process has stopped using it. Some earlier samples may differ too. Set fuse_transforms "
        "to false, and report your versions of Pillow and torchvision."
    ),
    "unpinned-batch": (
        "Pinning skips the tensors inside {kind}, so it can't help. "
        "Give that class a pin_memory() method."
    ),
    "unpinnable-batch": (
        "pin_memory is ruled out, since {reason}. To try it, return dense, contiguous CPU tensors "
        "from collate_fn."
    ),
    "fixed-workers-unsafe": (
        "num_workers={fixed} is kept because you asked for it, but only {limit} is known to be "
        "safe. Leave num_workers out, or make the dataset safe for more workers."
    ),
    # Limits of the machine.
    "trial-failed": "{settings} failed and was ruled out: {reason}.",
    "small-shared-memory": (
        "Shared memory ({have}) limits the speed. With {need}, the rate would be about "
        "{gain:.0%} higher (estimated). In Docker, raise --shm-size. Or pass reuse_buffers=True, "
        "which needs none."
    ),
    "limited": (
        "The limit on {resource} slows loading down. Without it, the rate would be about "
        "{gain:.0%} higher (estimated). Raise that limit."
    ),
    "does-not-fit": (
        "Your own settings are projected to need {need} of {resource}, and {have} is free, so they "
        "were not run. Raise that limit, or use smaller batches."
    ),
    "growing-memory": (
        "A reading process grows by {per_sample} a sample, or {per_epoch} an epoch. "
        "Look for a list or cache that __getitem__ appends to."
    ),
    "gpu-busy": (
        "The GPU was {percent:.0f}% busy before tuning, so another job shares it and the figures "
        "include that. Tune on an idle GPU."
    ),
    "cpu-busy": (
        "Other jobs used {percent:.0f}% of the CPU time that this one may have. Time spent waiting "
        "for a core was left out, so the figures are estimates for idle cores, and were not "
        "cached. Tune on idle cores, or give this job cores of its own."
    ),
    "erratic-runs": (
        "Runs of {settings} gave from {low:,.1f} to {high:,.1f} samples/s, so the intervals are "
        "wide, and the result was not cached. Tune again when the machine and the storage are calm."
    ),
    "flaky-read": (
        "Loading failed, and worked when it was tried again: {error}. In training it would end the "
        "run, so retry inside the dataset. The result was not cached."
    ),
    "bad-sample": (
        "Loading failed at {place}, and tuning passed over it. Training will meet that error too, "
        "so mend or remove the sample, or catch the error."
    ),
    "not-cached": (
        "The result could not be cached in {folder} ({cause}), so the next call tunes again. Set "
        "SPEEDTUNE_CACHE_DIR to a folder that you can write to."
    ),
    "study-not-stored": (
        "Writing the study to {place} failed, so its copy there is incomplete. Result.study has "
        "every trial. Check the storage."
    ),
    # How far the result can be trusted.
    "not-measured": "Nothing was measured, and {outcome}: {reason}",
    "short-budget": "The budget of {budget:g} s {effect}. Raise budget.",
    "unsettled-step": (
        "The step's time never settled, as when it compiles again for each shape. The figures are "
        "rough, and were not cached. Pad batches to a few shapes, or compile with dynamic=True."
    ),
    "no-lengths": "Batching by length was not tried: {reason}. Pass lengths=, or raise budget.",
    "unlisted-state": (
        "The step used {kind}, which is not in restore. Its parameters and state were put back, "
        "but buffers and schedulers that go with it were not. Add them to restore."
    ),
    "effective-batch-changed": (
        "No gradient accumulation turns batches of {size} into the effective batch of {old}, which "
        "is now {new}. Search only sizes that divide {old}."
    ),
    "lightning-rebuild": (
        "The loader loses its tuning if Lightning builds it again, as {cause}. "
        "Have its constructor pass **kwargs on to DataLoader, or pass it the tuned settings."
    ),
    "other-machine": "This config was tuned on another machine ({differences}). Tune again here.",
}

THREADS_FIX = "set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, or call cv2.setNumThreads(0)"

# Notes, for runs that differ from the user's own and are as good.
THREADS_ROUND = (
    "its workers each run many threads of BLAS, OpenMP or OpenCV. One each would probably be "
    "faster, but the data then differs, as when sums round otherwise. To accept that, "
    f"{THREADS_FIX}."
)
DRAWS_DIFFER = (
    "The data draws random numbers, and those depend on the number of workers. A seeded run gets "
    "other draws than with your own settings, and so may the rest of the script."
)
ROUNDING_DIFFERS = (
    "torch uses one thread in a worker, so sums in the data round differently there. A seeded run "
    "may differ in the last digits from one with your own settings."
)
ORDER_DIFFERS = (
    "The order of samples depends on the workers here, so a seeded run may get another order than "
    "with your own settings, and other random numbers. A resume that skips batches needs the "
    "workers of the run that it resumes."
)
RESEEDED = (
    "The transforms have a random generator of their own, which speedtune reseeds in each worker. "
    "A plain DataLoader would repeat their draws, so don't paste the number of workers into one."
)
OWN_FILES = (
    "The data is read through a file that is already open, in which speedtune gives each worker a "
    "position of its own. Don't paste the number of workers into a plain DataLoader."
)
DIFFERENCES = (DRAWS_DIFFER, ORDER_DIFFERS, RESEEDED, OWN_FILES)

DISABLED = "SPEEDTUNE_DISABLE is set, so nothing was measured, and your own settings stay."


@dataclass(frozen=True)
class Notice:
    """A warning. Programs go by `code`; `text` is for people, and ends in it."""

    code: str
    text: str


def warning(code: str, **values: object) -> Notice:
    return Notice(code, f"{WARNINGS[code].format(**values)} [{code}]")


def keeps_own_settings(code: str, reason: str) -> Notice:
    """For one of the engine's reasons, each of which has its own next step."""
    return Notice(code, f"{_KEEPS_OWN_SETTINGS.format(reason=reason)} [{code}]")


def redacted(text: str) -> str:
    """`text` with no user name, password or query in its URLs."""
    text = re.sub(r"(?<=://)[^\s/@:]*:(?!\d+/)[^@\n]*@(?:[^\s/@]*@)*|(?<=://)[^\s/@]+@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
