"""Signing in, and what is refused on the way."""

import time

import pytest
from joserfc.jwk import ECKey

from poold.config.loading import config_from
from poold.daemon.topology import check_startable
from poold.domain.errors import StartupError
from tests.support.sign_in import bearer, own_key


async def test_groups_give_a_role_and_a_team(company):
    node, provider = company
    expected = {
        ("staff",): ("member", None),
        ("staff", "blue-group", "unknown"): ("member", "blue"),
        ("staff", "blue-group", "red-leads"): ("lead", "red"),
        ("staff", "oncall"): ("viewer", None),
        ("oncall", "platform", "red-leads"): ("admin", "red"),
    }
    for groups, (role, team) in expected.items():
        session = await provider.sign_in(node, "7", groups, email="ann@example.com")
        assert (await node.get("/v1/me", headers=session)).json == {
            "name": "ann@example.com",
            "role": role,
            "team": team,
        }
    provider.user_info = {"groups": "oncall"}
    assert (await node.get("/v1/me", headers=await provider.sign_in(node, "8", None)))["role"] == "viewer"
    provider.user_info = {}
    refused = await provider.answer(node, "9", ["red-group"])
    assert (refused.error, "none of their groups" in refused.message) == ((403, "forbidden"), True)


async def test_a_name_takes_nothing_along(company):
    node, provider = company

    async def name_of(subject, **claims):
        return (await node.get("/v1/me", headers=await provider.sign_in(node, subject, **claims)))["name"]

    assert await name_of("1", email="ann@example.com") == "ann@example.com"
    assert (await name_of("2", email="ann@example.com")).startswith("ann@example.com-")
    assert await name_of("auth0|3", email="boss@example.com", email_verified=False) == "auth0_3"
    assert (await name_of("4", preferred_username="admin")).startswith("admin-")
    await node.post("/admin/keys", {"name": "on-call", "role": "operator"})
    for taken in ("on-call", "poold"):
        assert (await name_of(f"as-{taken}", preferred_username=taken)).startswith(f"{taken}-")
    assert await name_of("5", preferred_username="=Zoë <b>/x") == "_Zoë__b__x"


async def test_a_wrong_token_is_refused(company):
    node, provider = company
    wrong = {"iss": "http://127.0.0.1:1", "aud": "another", "nonce": "another", "exp": int(time.time()) - 60}
    for claim, value in wrong.items():
        refused = await provider.answer(node, "ann", ["platform"], **{claim: value})
        assert (refused.error, claim in refused.message) == ((403, "forbidden"), True), refused
    provider.signing_key = ECKey.generate_key("P-256")
    assert "signature" in (await provider.answer(node, "ann", ["platform"])).message
    assert (await node.get("/admin/people"))["people"] == []


async def test_an_answer_counts_once_and_only_in_the_browser_that_asked(company):
    node, provider = company
    provider.claims = {"sub": "ann", "groups": ["staff"]}
    (cookie, back), (other_cookie, other) = await provider.begin(node), await provider.begin(node)

    async def status(url, headers):
        return (await node.get(str(url), headers=headers, allow_redirects=False)).status

    assert await status(back, {}) == await status(back, other_cookie) == 403
    assert await status(back.update_query(state=back.query["state"][:-1] + "é"), cookie) == 403
    assert await status(back.update_query(code=other.query["code"]), cookie) == 403
    assert [await status(back, cookie), await status(back, cookie)] == [302, 403]
    denied = back.with_query(state=back.query["state"], error="<b>access_denied")
    page = await node.get(str(denied), headers=cookie | {"Accept": "text/html"})
    assert (page.headers["Content-Type"], b"access_denied" in page.body) == ("text/plain; charset=utf-8", True)


async def test_a_sign_in_leads_only_to_the_pools_own_pages(company):
    node, provider = company
    for page in ("https://other.example", "//other.example", "/\\other.example", "/%09/other.example", "javascript:1"):
        assert (await node.get("/auth/login", params={"next": page}, allow_redirects=False)).status == 400
    done = await provider.answer(node, "ann", ["staff"], "?next=%23chat/m")
    assert done.headers["Location"] == f"{node.url()}/#chat/m"
    assert "HttpOnly; Max-Age=43200; Path=/; SameSite=Lax" in done.headers.getall("Set-Cookie")[-1]
    elsewhere = await node.get("/auth/login", headers={"Host": "localhost"}, allow_redirects=False)
    assert elsewhere.headers["Location"].startswith(f"{node.url()}/auth/login?")


async def test_a_cookie_counts_only_for_the_pools_own_pages(company):
    node, provider = company
    session = await provider.sign_in(node, "root", ["platform"])
    cookie = {"Cookie": session["Cookie"]}
    for foreign in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        for path in ("/admin/keys", "/v1/me/keys", "/v1/chat/completions", "/auth/logout"):
            assert (await node.post(path, {"name": "x"}, headers=cookie | foreign)).error == (403, "forbidden")
    assert (await node.get("/upstream/m/x", headers=cookie | {"Sec-Fetch-Site": "cross-site"})).status == 403
    assert (await node.get("/admin/keys", headers=cookie)).status == 200
    assert (await node.post("/admin/keys", {"name": "x"}, headers=session)).status == 200
    assert (await node.get("/admin/audit?subject=x"))["changes"][0]["actor"] == "root"
    assert (await node.post("/auth/logout", headers=session)).status == 200
    assert (await node.get("/v1/me", headers=session)).status == 401


async def test_sessions_expire_and_keys_wait_for_a_new_sign_in(company, monkeypatch):
    node, provider = company
    session = await provider.sign_in(node, "ann")
    key, now = await own_key(node, session), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 13 * 3600)
    assert [(await node.get("/v1/me", headers=each)).status for each in (session, key)] == [401, 200]
    monkeypatch.setattr(time, "time", lambda: now() + 31 * 86_400)
    assert "must sign in again" in (await node.get("/v1/me", headers=key)).message
    session = await provider.sign_in(node, "ann")
    assert (await node.get("/v1/me", headers=key)).status == 200
    assert (await provider.answer(node, "ann", [])).status == 403
    assert [(await node.get("/v1/me", headers=each)).status for each in (session, key)] == [401, 401]


async def test_keys_work_while_the_provider_is_down(company):
    node, provider = company
    assert (await node.get("/v1/models", headers={})).status == 401
    session = await provider.sign_in(node, "ann")
    key = await own_key(node, session)
    await provider.stop()
    assert (await node.get("/auth/login")).error == (503, "provider_unavailable")
    for headers in (session, key, bearer("the-admin-key")):
        assert (await node.get("/v1/me", headers=headers)).status == 200


@pytest.mark.parametrize(
    ("router", "oidc", "problem"),
    [
        ({"admin_key": "a"}, {}, "router.public_url"),
        ({"public_url": "https://llm.example.com"}, {}, "router.admin_key"),
        (None, {"issuer": "http://id.example.com"}, "https"),
        (None, {"roles": {"staff": "client"}}, "oidc.roles.staff"),
        (None, {"roles": {}}, "nobody could sign in"),
        (None, {"member_limits": {"rmp": 1}}, "rpm"),
    ],
)
def test_a_wrong_table_is_named(router, oidc, problem):
    tables = {
        "router": router or {"admin_key": "a", "public_url": "https://llm.example.com"},
        "oidc": {"issuer": "https://id.example.com", "client_id": "poold", "roles": {"*": "member"}} | oidc,
    }
    with pytest.raises(StartupError, match=problem):
        check_startable("all", config_from(tables, None, {}))
