import pytest

from loadtests.stores import PostgresServer
from service.history.history import History
from service.settings import Settings
from tests.support import require


@pytest.fixture(scope="package")
def postgres():
    require("initdb")
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        return Settings(history=str(tmp_path / "history"), history_images=str(tmp_path / "images"))
    url = request.getfixturevalue("postgres").new_database()
    return Settings(history=url, history_images=str(tmp_path / "images"))


@pytest.fixture
def history(settings):
    yield (opened := History(settings))
    opened.database.close()
