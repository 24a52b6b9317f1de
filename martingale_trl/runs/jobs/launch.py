"""A run's accelerate config: what it asks for, and the command that starts its ranks."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass, field, fields
from typing import Any, Self

from martingale_trl.data.config_file import read_yaml, unknown_setting
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hardware import STRATEGIES, Strategy

LOOPBACK = "127.0.0.1"
SRUN = "srun"

_LEGACY_KEYS = {"dynamo_backend", "fp16"}
_ZERO: dict[tuple[Any, str, str], Strategy] = {
    (2, "none", "none"): "zero2",
    (3, "none", "none"): "zero3",
    (3, "cpu", "cpu"): "zero3_offload",
}


@dataclass(frozen=True)
class Launch:
    """Without a file, it is one plain process."""

    path: str | None = None
    processes: int = 1
    """Over all machines."""
    machines: int = 1
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str | None) -> Self:
        if path is None:
            return cls()
        values = read_yaml(path)
        counts = {"num_processes": values.get("num_processes"), "num_machines": values.get("num_machines", 1)}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise MartingaleError(f"{path} must give {name}, as a whole number above 0.")
        processes, machines = counts.values()
        if processes % machines:
            raise MartingaleError(
                f"{path}: num_processes counts over all machines, so make it a multiple of num_machines."
            )
        return cls(path, processes, machines, values)

    @property
    def gpus_per_machine(self) -> int:
        return 0 if self.path is None or self.values.get("use_cpu") else self.processes // self.machines

    @property
    def strategy(self) -> Strategy:
        kind = self.values.get("distributed_type")
        if kind in ("NO", "MULTI_GPU"):
            return "ddp"
        if kind == "FSDP" and (self.values.get("fsdp_config") or {}).get("fsdp_version") == 2:
            return "fsdp2"
        if kind == "DEEPSPEED" and (strategy := _ZERO.get(self._zero())):
            return strategy
        raise MartingaleError(
            f"{self.path} is not plainly one of {', '.join(STRATEGIES)}. Name the nearest with --strategy."
        )

    def _zero(self) -> tuple[Any, str, str]:
        """ZeRO's stage, and where the optimiser and the weights are offloaded to."""
        section, parts = self.values.get("deepspeed_config") or {}, ("offload_optimizer", "offload_param")
        if file := section.get("deepspeed_config_file"):
            zero = read_yaml(file).get("zero_optimization") or {}  # JSON is YAML too.
            stage, devices = zero.get("stage"), [(zero.get(part) or {}).get("device") for part in parts]
        else:
            stage, devices = section.get("zero_stage"), [section.get(f"{part}_device") for part in parts]
        return stage, str(devices[0] or "none"), str(devices[1] or "none")

    def check(self) -> None:
        """Accelerate would refuse a wrong key only when training begins, and pass over one in a section."""
        from accelerate.commands.config.config_args import ClusterConfig  # It imports torch.
        from accelerate.commands.launch import launch_command_parser

        if self.values.get("distributed_type") == "DEEPSPEED":
            require_extra("deepspeed", needed_by=str(self.path))
        flags = vars(launch_command_parser().parse_args(["-"]))
        for section, keys, known in (
            ("", self.values, {setting.name for setting in fields(ClusterConfig)} | _LEGACY_KEYS),
            ("deepspeed_config.", self.values.get("deepspeed_config") or {}, flags),
        ):
            if unknown := [key for key in keys if key not in known]:
                raise MartingaleError(f"{self.path}: {unknown_setting(unknown[0], known, section)}")

    def nodes(self) -> list[str]:
        """Those that train: the first of the Slurm job's, so that the rest can serve. None on one machine."""
        if self.machines == 1:
            return []
        names = []
        if job := os.environ.get("SLURM_JOB_NODELIST"):
            names = subprocess.check_output(["scontrol", "show", "hostnames", job], text=True).split()
        if len(names) < self.machines:
            found = f"this Slurm job has {len(names)}" if names else "this is no Slurm job"
            raise MartingaleError(
                f"{self.path} asks for {self.machines} machines, and {found}. Submit the command with "
                f"sbatch --nodes {self.machines}, or set num_machines to 1."
            )
        return names[: self.machines]

    def command(self, module: str) -> list[str]:
        python = [sys.executable, "-P", "-m"]  # -P: no file in the working directory stands in for a library.
        if self.path is None:
            return [*python, module]
        launcher = [*python, "accelerate.commands.launch"]
        options = ["--config_file", self.path, "--main_process_port", str(_free_port())]
        if nodes := self.nodes():
            step = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
            step += ["--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--kill-on-bad-exit=1"]
            # Only each node's own shell knows its rank.
            ranked = 'exec "$1" "$2" "$3" "$4" --machine_rank "$SLURM_PROCID" "${@:5}"'
            launcher = [SRUN, *step, "--export=ALL", "bash", "-c", ranked, "launch", *launcher]
            first = self.values.get("main_process_ip") or nodes[0]
            options += ["--main_process_ip", first, "--rdzv_backend", "static"]
            options += ["--deepspeed_multinode_launcher", "standard"]  # Its default would start them by ssh.
        return [*launcher, *options, "--module", module]


def _free_port() -> int:
    """So that two runs on one machine do not meet at Accelerate's default."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
