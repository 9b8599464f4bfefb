import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuiwatch.masking import is_secret_name, mask_command

SECRET_NAMES = """--token --hf-token --hub_token --api-key --apikey --apiKey --password --db.passwd HF_TOKEN
    WANDB_API_KEY AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE OPENAI_KEY PGPASSWORD MYSQL_PWD GITHUB_TOKEN_2
    --NotebookApp.token --client-secret DB_PASS --hftoken"""
ORDINARY_NAMES = """--max-tokens --max_new_tokens --tokenizer --tokenizer-name --eos-token --pad_token --eos_token_id
    --token-budget --token-file --password-stdin --no-password --text-key --keyframes --two-pass --author PWD
    TOKENIZERS_PARALLELISM SSH_AUTH_SOCK CUDA_VISIBLE_DEVICES --"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_the_value_of_a_secret_name_is_masked(name):
    assert is_secret_name(name)
    assert mask_command(["run", f"{name}=two words", "next"]) == ("run", f"{name}=***", "next")
    if name.startswith("-"):
        assert mask_command(["run", name, "-x7 y", "next"]) == ("run", name, "***", "next")


@pytest.mark.parametrize("name", ORDINARY_NAMES.split())
def test_other_names_keep_their_values(name):
    command = ("run", name, "5", f"{name}=5", "-c", f"run {name} 5 {name}=5")
    assert not is_secret_name(name)
    assert mask_command(command) == command


def test_a_switch_does_not_swallow_the_next_option():
    command = ("run", "--use-auth-token", "--lr", "3", "--token", "-v", "-c", "run --use-auth-token --lr 3")
    assert mask_command(command) == command


@pytest.mark.parametrize(
    ("script", "masked"),
    [
        ("HF_TOKEN=abc python a.py --lr 3", "HF_TOKEN=*** python a.py --lr 3"),
        ("export API_KEY='a b'; run --fast --token \"c d\" && ls", "export API_KEY=***; run --fast --token *** && ls"),
        ("run --password=a\\ b --token x|tee log", "run --password=*** --token ***|tee log"),
        ("run --env HF_TOKEN=abc --env=API_KEY=def", "run --env HF_TOKEN=*** --env=API_KEY=***"),
        ("run --token 'cut off", "run --token ***"),
        ('run {"api_key": "abc", "n": 1}', 'run {"api_key": ***, "n": 1}'),
        ("curl -H 'Authorization: Bearer abc' url", "curl -H 'Authorization: ***' url"),
        ("get https://a.example/x?token=abc&page=2", "get https://a.example/x?token=***&page=2"),
    ],
)
def test_secrets_inside_a_script_are_masked(script, masked):
    assert mask_command(["sh", "-c", script]) == ("sh", "-c", masked)
    assert mask_command([script]) == (masked,)


def test_a_urls_password_is_masked():
    command = "run --db=postgres://ml:p@ss@db:5432/x redis://:pw@cache http://host:80/a@b"
    masked = "run --db=postgres://ml:***@db:5432/x redis://:***@cache http://host:80/a@b"
    assert shlex.join(mask_command(command.split())).replace("'", "") == masked


@pytest.mark.parametrize("prefix", ["hf_", "sk-", "sk-proj-", "ghp_", "github_pat_", "glpat-", "xoxb-", "AIza"])
def test_a_well_known_token_is_masked_under_any_name(prefix):
    token = prefix + "aB3" * 12
    assert mask_command(["run", token, f"--with={token}"]) == ("run", "***", "--with=***")


def test_an_aws_key_is_masked_and_lookalikes_are_not():
    lookalikes = ("hf_transfer", "task-with-a-very-long-name-2024", "sk-learn-baseline-experiment")
    assert mask_command(["AKIA" + "X7" * 8, *lookalikes]) == ("***", *lookalikes)


@given(st.lists(st.lists(st.sampled_from(["--token", "key", "=", " ", "'", '"', "\\", "://", ":", "@", "\n", "é"]))))
def test_any_command_keeps_its_number_of_arguments(pieces):
    assert len(mask_command(map("".join, pieces))) == len(pieces)
