"""A real Slurm with two nodes, as plain processes on the hosts of a Network."""

import contextlib
import itertools
import os
import re
import subprocess

from tests.launch.network import HOSTS, require_programs, unavailable
from tests.launch.scripts import environment, wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
MessageTimeout=60
KillWait=120
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-2] CPUs=2 RealMemory=1000
PartitionName=DEFAULT Nodes=ALL PriorityTier=1
PartitionName=main Default=YES
PartitionName=graceful PreemptMode=CANCEL GraceTime=120
PartitionName=abrupt PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2
"""


class Cluster:
    def __init__(self, network, folder):
        self.network = network
        # Nodes share no temporary folder.
        self.env = environment(SLURM_CONF=folder / "slurm.conf", TMPDIR=network.private)

    def run(self, *command, env=None, check=True):
        done = subprocess.run(
            [*self.network.on("head"), *map(str, command)],
            env={**self.env, **{name: str(value) for name, value in (env or {}).items()}},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, env=None):
        number = self.run("sbatch", "--parsable", "--gres=none", *arguments, env=env)
        return SlurmJob(self, number)

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--partition=main", "--format=%t %D", check=False) == "idle 2"


class SlurmJob:
    def __init__(self, cluster, number):
        self.cluster, self.number = cluster, number

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.cluster.run("scontrol", "show", "job", self.number))[1]

    @property
    def log(self):
        return "".join(path.read_text() for path in self.cluster.network.folder.glob(f"*-{self.number}.log"))

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_until(self, condition):
        polls = itertools.count(1)
        wait_until(lambda: condition() or (next(polls) % 50 == 0 and self.has_ended()), lambda: self.log)
        assert condition(), self.log

    def wait(self):
        """Its state, exit code and number of requeues."""
        wait_until(self.has_ended, lambda: self.log, pause=0.3)
        return self.field("JobState"), int(self.field("ExitCode").split(":")[0]), int(self.field("Restarts"))


@contextlib.contextmanager
def slurm_on(network):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    folder = network.folder / "slurm"
    (folder / "state").mkdir(parents=True)
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    cluster, daemons, log = Cluster(network, folder), [], folder / "daemons.log"

    def start(host, *command):
        with log.open("a") as output:
            daemons.append(
                subprocess.Popen([*network.on(host), *command], env=cluster.env, stdout=output, stderr=output)
            )

    def has_lost_a_daemon():
        return any(daemon.poll() is not None for daemon in daemons)

    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    start("head", "munged", "-F", "--force", *(f"--{name}={folder}/munge.{files[name]}" for name in files))
    wait_until(lambda: (folder / "munge.socket").exists() or has_lost_a_daemon(), log.read_text)
    start("head", "slurmctld", "-D", "-c", "-i")
    for host in HOSTS:
        start(host, "slurmd", "-D", "-N", host)
    wait_until(lambda: has_lost_a_daemon() or cluster.is_idle(), log.read_text, pause=0.3)
    if has_lost_a_daemon():
        unavailable(f"Slurm can't start:\n{log.read_text()}")
    yield cluster  # The daemons end with the network.
