"""The Serve application, with a target whose passes take as long as a large model's. A tiny one's stream then lasts
through a long fault, and takes little CPU."""

import time

import ray

from foredraft.actors import remote
from foredraft.cluster import app, replica
from foredraft.cluster.config import Config
from foredraft.cluster.engine import launcher

PASS_SECONDS = 0.05


def build(config: Config):
    app.ClusterReplica = ClusterReplica
    return app.build(config)


class ClusterReplica(replica.ClusterReplica):
    async def __init__(self, *arguments):
        launcher.TargetActor = TargetActor
        await super().__init__(*arguments)


@ray.remote(**remote.OPTIONS)
class TargetActor(remote.Host):
    def __init__(self, incarnation):
        from foredraft.actors.target import Target
        from foredraft.models.backends.cpu.runner import CpuRunner

        run = CpuRunner.run

        def run_slowly(runner, batch):
            result = run(runner, batch)
            time.sleep(PASS_SECONDS)
            return result

        CpuRunner.run = run_slowly
        super().__init__(Target(incarnation))
