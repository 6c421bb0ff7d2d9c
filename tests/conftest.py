import pytest
from hypothesis import HealthCheck, settings

from tenor.cli import main
from tests import tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The slowest tests go first, so that no worker is left to finish them alone.
    items.sort(key=lambda item: item.get_closest_marker("real") is None)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def model():
    return tiny.trained()[0]


@pytest.fixture
def control():
    return tiny.trained()[1]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def control_folder(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("controls") / "kind"
    tiny.train(model_folder).save_pretrained(folder)
    return folder


@pytest.fixture
def run(capsys):
    """Run the command in this process, and return its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code or 0, *capsys.readouterr()

    return run
