import re
import tomllib
from pathlib import Path

import attrs
import pytest

from poold.config.loading import load_config
from poold.config.schema import Settings
from poold.domain import codec
from poold.domain.errors import StartupError
from poold.domain.gpus import GpuSet
from poold.domain.models.spec import SleepOverrides
from poold.models.spec import ModelSpec

ROOT = Path(__file__).parents[2]
SAMPLE = '[router]\nport = 8100\n\n[models."組織/名前:v1"]\nfake = true\nfake_response = """\nfirst\nsecond"""\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, environ=None, **options):
        file = tmp_path / "conf/my.toml"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(str(file), environ or {}, **options)

    return read


def test_the_defaults(load):
    written = codec.write(load(""))
    expected = {
        "node": {"host": "127.0.0.1", "drain_timeout_s": 30, "insecure": False},
        "router": {
            "port": 8000,
            "api_keys": [],
            "queue_timeout_s": 600,
            "request_timeout_s": 0,
            "client_stall_timeout_s": 60,
            "max_body_mb": 128,
        },
        "manager": {"port": 9000, "etcd": []},
        "worker": {
            "port": 7000,
            "engine_ports": [8001, 8999],
            "start_timeout_s": 1800,
            "max_queue": 1024,
            "reserve_gib": 0.5,
        },
        "cluster": {"managers": [], "heartbeat_interval_s": 30, "heartbeat_timeout_s": 60},
        "sleep": {"level1_after_s": 300, "level2_after_s": 1800, "unload_after_s": None, "min_awake_s": 10},
    }
    assert {table: {key: written[table][key] for key in keys} for table, keys in expected.items()} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, newline):
    config = load(SAMPLE.replace("\n", newline).encode(encoding))
    assert config == load(SAMPLE)
    assert (config.router.port, config.models["組織/名前:v1"].fake_response) == (8100, "first\nsecond")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("[router]\nprot = 1", "router.prot is not a known key. Did you mean 'port'?"),
        ("[ruter]", "Did you mean 'router'?"),
        ('[models."a/b"]\nmodelname = "x"', "models.'a/b'.modelname is not a known key. Did you mean 'model_name'?"),
        ('[router]\nport = "8000"', "router.port must be a whole number, not text in quotes"),
        ("[router]\nport = 80000", "router.port must be from 1 to 65535"),
        ('[router]\napi_keys = "secret"', "router.api_keys must be a list"),
        ("router = 5", "router must be a table"),
        ("[[models]]\nalias = 'a'", "models must be a table"),
        ("[models.a]\nfake = true\ngpu_id = 0,1", 'gpu_id = "0,1"'),
        ("[models.a]\nfake = True", "Write true or false"),
        ("[models.org/name]\nfake = true", '[models."org/name"]'),
        ("[models.qwen2.5]\nfake = true", '[models."qwen2.5"]'),
        ("[models.llama-3.1]\nfake = true\n[models.llama-3.2]\nfake = true", '[models."llama-3.1"]'),
        ("[models.v1]\nfake = true\n[models.v1.2.3]\nfake = true", '[models."v1.2.3"]'),
        ("[models.a]\nfake = true\n[models.a.slep]\nmin_awake_s = 1", "Did you mean 'sleep'?"),
        ("[models.modèle]\nfake = true", "Put the alias in quotes"),
        ('{"router": {"port": 8000}}', "looks like JSON"),
        ("[node]\nstate_dir = '$HOME/x'", "'$HOME/x' begins with a variable"),
        ("[node]\nadvertise_host = 'gpu-1:7000'", "node.advertise_host must be a name or an address alone"),
        ("[router]\nhost = 'http://gpu-1'", "router.host must be a name or an address alone"),
        ("[models.a]\nalias = 'b'\nfake = true", "differs from the table's name"),
        ("[models.a]\nmodel_name = org/name", "Put text in quotes"),
        ("[node]\nid = \u201cbox\u201d", "curly quotes"),
        ("router:\n  port: 8000\n", "looks like YAML"),
        ("[node]\nid = 'caf\xe9'".encode("latin-1"), "line 2 is not UTF-8"),
        ("[node]".encode("utf-16"), "line 1 is not UTF-8. Save the file as UTF-8"),
        ("[worker]\nengine_ports = [9000, 8000]", "the first and the last port"),
        ("[worker]\ngpu_ports = { base_prot = 1 }", "Did you mean 'base_port'?"),
        ("[worker]\nreserve_gib = nan", "worker.reserve_gib"),
        ("[cluster]\nheartbeat_interval_s = 90", "heartbeat_timeout_s must be longer"),
        ("[cluster]\nmanagers = ['ftp://x']", "cluster.managers holds 'ftp://x'"),
        ("[tls]\ncert = 'a.pem'", "tls.key is required"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_the_key_and_the_fix(load, content, says):
    with pytest.raises(StartupError) as refusal:
        load(content)
    assert says in str(refusal.value)
    assert re.match(r"/\S+/conf/my\.toml\b.*\Z", str(refusal.value))


def test_a_bad_secret_is_not_repeated_in_the_message(load):
    with pytest.raises(StartupError, match="admin_key") as refusal:
        load("[router]\nadmin_key = 'my secret'")
    assert "my secret" not in str(refusal.value)


def test_the_file_is_found_by_flag_then_variable_then_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for port, name in enumerate(("flag.toml", "variable.toml", "poold.toml"), 1):
        (tmp_path / name).write_text(f"[router]\nport = {port}")
    environ = {"POOLD_CONFIG": "variable.toml"}
    found = load_config("flag.toml", environ), load_config(None, environ), load_config(None, {})
    assert [each.router.port for each in found] == [1, 2, 3]
    with pytest.raises(StartupError, match=r"absent\.toml: No such file"):
        load_config("absent.toml", {})


def test_a_path_in_the_home_of_an_unknown_user_is_a_missing_file():
    with pytest.raises(StartupError, match=r"~no-such-user/poold\.toml: No such file"):
        load_config("~no-such-user/poold.toml", {})


def test_the_environment_fills_in_what_the_file_leaves_out(load):
    environ = {"POOLD_ADMIN_KEY": "admin\n", "STATE_DIRECTORY": "/var/lib/x:/other", "XDG_STATE_HOME": "/xdg"}
    config = load("", environ)
    assert (config.router.admin_key, config.token, config.state_dir) == ("admin", "admin", Path("/var/lib/x"))
    assert load("", environ | {"POOLD_CLUSTER_TOKEN": "token"}).token == "token"
    assert load("[router]\nadmin_key = 'file'", environ).router.admin_key == "file"
    assert load("", {"XDG_STATE_HOME": "/xdg"}).state_dir == Path("/xdg/poold")


def test_paths_start_at_the_files_folder_or_at_home(load, tmp_path):
    config = load("[node]\nstate_dir = '~/state'\n[models.a]\nmodel_path = 'a'\n[models.b]\nmodel_path = '~/b'")
    assert config.state_dir == Path.home() / "state"
    assert [each.model_path for each in config.models.values()] == [str(tmp_path / "conf/a"), "~/b"]


def test_models_from_the_command_line(load, tmp_path):
    (tmp_path / "my tuned model").mkdir()
    models = load("", models=["org/name", "./my tuned model/"]).models
    assert models["org/name"].model_name == "org/name"
    assert models["my-tuned-model"].model_path == str(tmp_path / "my tuned model")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("10.0.0.5", "http://10.0.0.5:9000"),
        ("head:9100/", "http://head:9100"),
        (" https://head.example/ ", "https://head.example"),
        ("[::1]", "http://[::1]:9000"),
    ],
)
def test_manager_urls_as_people_write_them(load, written, meant):
    assert load("", managers=[written]).cluster.managers == (meant,)


def test_an_etcd_endpoint_needs_no_scheme_or_port(load):
    assert load('[manager]\netcd = ["a/", "b:2479"]').manager.etcd == ("http://a:2379", "http://b:2479")


@pytest.mark.parametrize("endpoint", ["", "ftp://a", "a:port", "http://me:secret@a:2379", "me:secret@a"])
def test_a_bad_etcd_endpoint_is_refused_without_showing_a_password(load, endpoint):
    with pytest.raises(StartupError, match=r"manager\.etcd holds") as refused:
        load(f'[manager]\netcd = ["{endpoint}"]')
    assert "secret" not in str(refused.value)


def test_two_model_folders_of_one_name_are_refused(load):
    assert list(load("", models=["/a/final", "/a/final/"]).models) == ["final"]
    with pytest.raises(StartupError, match="/a/final and /b/final would both be served as 'final'"):
        load("", models=["/a/final", "/b/final"])


def test_a_relative_command_starts_at_the_files_folder(load):
    config = load(
        '[vllm]\ncommand = ["./wrap", "./arg"]\n[vllm.runtimes.old]\ncommand = ["docker"]\n'
        '[llamacpp]\ncommand = ["bin/llama-server"]'
    )
    folder = Path(config.origin).parent
    assert (config.vllm.command, config.vllm.runtimes["old"].command) == ((f"{folder}/wrap", "./arg"), ("docker",))
    assert config.llamacpp.command == (f"{folder}/bin/llama-server",)


@pytest.mark.parametrize(
    ("table", "ports", "legacy"),
    [
        ("{ base_port = 8081, port_offset = 7 }", [8081, 8088, 8081], False),
        ('{ "0" = 8081, "1" = 8088 }', [8081, 8088, 8081], False),
        ("{ gpu0 = 8081, gpu1 = 8088, both = 8095 }", [8081, 8088, 8095], True),
    ],
)
def test_gpu_ports(load, caplog, table, ports, legacy):
    rule = load(f"[worker]\ngpu_ports = {table}").worker.gpu_ports
    assert [rule.first_for(GpuSet(gpus)) for gpus in ([0], [1], [0, 1])] == ports
    assert ("legacy" in caplog.text) == legacy


@pytest.mark.parametrize(
    "path", [ROOT / "poold.toml.example", *(ROOT / "examples").glob("*.toml")], ids=lambda p: p.name
)
def test_the_shipped_configs_load(path):
    assert load_config(str(path), {}).models


def test_the_example_shows_the_true_defaults(load):
    example = load((ROOT / "poold.toml.example").read_text())
    assert attrs.evolve(example, models={}) == load("")


@pytest.mark.parametrize(
    ("table", "on_sockets"),
    [
        ("", True),
        ("engine_sockets = false", False),
        ("engine_ports = [9000, 9100]", False),
        ("gpu_ports = { base_port = 8081 }", False),
        ("engine_ports = [9000, 9100]\nengine_sockets = true", True),
    ],
)
def test_engines_get_sockets_unless_the_config_chooses_their_ports(load, table, on_sockets):
    assert load(f"[worker]\n{table}").worker.engine_sockets is on_sockets


def test_the_examples_commented_keys_are_valid_too(load):
    text = re.sub(r"(?m)^# (?=[\w.]+ = |\[)", "", (ROOT / "poold.toml.example").read_text())
    assert len(load(text).models) == len(tomllib.loads(text)["models"]) > 1


def test_every_key_is_in_the_reference():
    reference = (ROOT / "docs/running/configuration.md").read_text()
    tables = [field.type for field in attrs.fields(Settings) if attrs.has(field.type)]
    keys = {field.name for table in (*tables, ModelSpec, SleepOverrides) for field in attrs.fields(table)}
    assert {key for key in keys if f"`{key}`" not in reference} == set()
