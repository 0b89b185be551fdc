import pytest


@pytest.mark.parametrize("path", ["timeline", "pool", "overview", "events/search", "requests", "form"])
async def test_an_unknown_parameter_is_refused_also_where_calls_are_not_audited(pool, path):
    assert (await pool.get(f"/admin/{path}")).status == 200
    refused = await pool.get(f"/admin/{path}?untill=1")
    assert refused.error == (400, "invalid_request") and "untill" in refused.message


async def test_a_health_checker_may_add_any_parameter(pool):
    for role in ("router", "manager", "worker"):
        assert (await pool.get("/health?probe=1", role=role)).status == 200
