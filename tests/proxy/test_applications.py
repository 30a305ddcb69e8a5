"""Health on a Serve that holds two models and another program."""

from types import SimpleNamespace

from ray.serve._private.common import DeploymentID, EndpointInfo
from ray.serve._private.proxy_router import ProxyRouter

from foredraft.cluster.proxy.applications import DEPLOYMENT, Applications
from foredraft.cluster.ray_internals import ServeProxy
from support.virtual_time import in_virtual_time

ROUTES = {("Shop", "shop"): "/", (DEPLOYMENT, "up"): "/up", (DEPLOYMENT, "down"): "/down"}


class Proxy(ServeProxy):
    """Over Serve's real route table. The router first picks a replica that is down."""

    def __init__(self, routes):
        router = ProxyRouter(lambda found, _: SimpleNamespace(app_name=found.app_name, deployment_name=found.name))
        router.update_routes({DeploymentID(*names): EndpointInfo(route) for names, route in routes.items()})
        self._proxy = SimpleNamespace(proxy_router=router)

    async def call_replica(self, application, method, session_id):
        return application == "up" and bool(session_id), True


@in_virtual_time
async def test_each_model_has_its_own_health_and_other_programs_keep_their_routes():
    applications = Applications(Proxy(ROUTES))
    assert [await applications.health(name).check() for name in ("up", "down", "")] == [True, False, True]
    assert applications.route("/down/health") == (applications.health("down"), "/health")
    assert applications.route("/health") is None


@in_virtual_time
async def test_with_no_application_the_service_is_down():
    assert not await Applications(Proxy({})).route("/health").health.check()
