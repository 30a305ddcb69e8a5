"""The process behind one node of `support.cluster`. Only these processes import Ray, in its private environment."""

import json
import os
import queue
import threading
import traceback
from multiprocessing.connection import Connection

from foredraft.cluster.launch.head import kill_session


def main(descriptor):
    """Calls the functions that it is sent, on the main thread, with which Ray's processes would die."""
    connection, calls = Connection(descriptor), queue.SimpleQueue()

    def follow_parent():
        try:
            while True:
                calls.put(connection.recv())
        finally:
            kill_session(os.getpid())
            os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    while True:
        function, arguments = calls.get()
        try:
            connection.send((function(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def start_head(metrics, options):
    """Returns the cluster's address, and the node's id and metrics port. `options` are for `ray.init`."""
    import ray

    from foredraft.cluster import ray_internals

    ray_internals.skip_cluster_services(metrics)
    quiet = {"include_dashboard": False, "log_to_driver": False}
    ray.init("local", num_cpus=0, object_store_memory=80 << 20, **quiet, **options)
    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    return context.gcs_address, node["NodeID"], node["MetricsExportPort"]


def start_worker(address, metrics, shape):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from foredraft.cluster import ray_internals

    global _node
    ray_internals.skip_cluster_services(metrics)
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    parameters = RayParams(gcs_address=address, object_store_memory=80 << 20, **ports, **shape)
    _node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
    return _node.node_id, _node.metrics_export_port


def deploy(config):
    """What the dashboard does with the config that `serve deploy` or KubeRay sends it."""
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    schema = ServeDeploySchema.model_validate(config)
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config,
    )
    _get_global_client().deploy_apps(schema)


def delete_applications():
    from ray.serve.context import _get_global_client

    if client := _get_global_client(raise_if_no_controller_running=False):
        client.delete_apps(list(applications()), blocking=False)


def applications():
    from foredraft.cluster.ray_internals import serve_details

    return json.loads(json.dumps((serve_details() or {}).get("applications", {}), default=str))  # No Ray types.


def actors():
    import ray

    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]


def placement_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def available_resources():
    import ray

    return ray.available_resources()


def live_nodes():
    import ray

    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
