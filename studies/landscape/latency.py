"""Training from S3 against training from a local disk, at 0, 10 and 50 ms of latency.

    python -m studies.landscape.latency

The server is SeaweedFS where `weed` is on PATH, and otherwise moto, which is several times slower.
The step stands for 500 samples/s. A run resumes from studies/results/latency.jsonl.
"""

import gc
import os
import shutil
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from statistics import harmonic_mean
from typing import Any

import s3fs
import servers
from torch.utils.data import DataLoader, Subset
from workloads import device_step

import speedtune
from studies.landscape.noise_images import AUGMENT, noise_folder
from studies.landscape.plots import paired_bars
from studies.tools.stopwatch import Record, epoch_rate

BATCH, STEP = 32, partial(device_step, 1 / 500)
DEFAULT_SAMPLES = 640  # Without workers the rate is steady from the first batch on.


def seaweedfs(folder: str) -> Any:
    ports = {name: servers.free_port() for name in ("master", "volume", "filer", "s3")}
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-s3.port.iceberg=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={servers.free_port()}"]
    return servers.serving(command, ports["s3"])


def upload(port: int) -> None:
    client = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", skip_instance_cache=True)
    root = noise_folder()
    time.sleep(3)  # Until the server has a volume to write to.
    client.mkdir("noise")
    files = {f"noise/{path.relative_to(root)}": path.read_bytes() for path in root.glob("*/*.jpg")}
    client.pipe(files, batch_size=8)


def tune(images: Any) -> dict[str, Any]:
    arguments = {"step": STEP, "restore": [], "cache": False, "verbose": False}
    result = speedtune.tune(images, BATCH, shuffle=True, fetch_threads="auto", **arguments)
    return {"settings": result.config.values(), "seconds": result.seconds}


def main(stack: ExitStack) -> None:
    record, folder = Record("latency"), stack.enter_context(tempfile.TemporaryDirectory())
    port = stack.enter_context(seaweedfs(folder) if shutil.which("weed") else servers.moto())
    upload(port)
    gc.collect()  # Or each forked worker would try to close the uploader's connections.
    places = {"local": speedtune.ImageFolder(noise_folder(), AUGMENT)}
    for ms in (0, 10, 50):
        url = f"http://127.0.0.1:{stack.enter_context(servers.proxy(port, ms / 1000))}"
        places[f"S3, {ms} ms"] = speedtune.ImageFolder(
            "s3://noise", AUGMENT, storage_options={"endpoint_url": url}
        )
    tuned = {name: record.once(f"{name}/tuning", tune, images) for name, images in places.items()}
    configs = {name: speedtune.Config(**found["settings"]) for name, found in tuned.items()}
    for repeat in range(3):
        for name in list(places)[:: (-1) ** repeat]:
            record.once(
                f"{name}/tuned/{repeat}", epoch_rate, configs[name].loader(places[name]), STEP
            )
    rates = {}
    for name, images in places.items():
        loader = DataLoader(Subset(images, range(DEFAULT_SAMPLES)), BATCH, shuffle=True)
        default = record.once(f"{name}/default", epoch_rate, loader, STEP)
        rates[name] = default, harmonic_mean(record.under(f"{name}/tuned").values())
    for name, (default, rate) in rates.items():
        pick = f"{configs[name].num_workers} x {configs[name].fetch_threads}"
        longer = rates["local"][1] / rate - 1
        seconds = tuned[name]["seconds"]
        print(f"| {name} | {default:.0f} | {rate:.0f} | {pick} | {seconds:.0f} s | {longer:+.0%} |")
    paired_bars("latency", {"With a step of 500 samples/s": rates})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(servers.DUMMY_ENVIRONMENT)
    with ExitStack() as cleanup:
        main(cleanup)
