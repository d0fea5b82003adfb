import pytest


@pytest.fixture(params=["local", "remote"])
def put(request, tmp_path):
    """It stores bytes under a name, on disk or on a server, and returns the path or the URL."""
    server = request.getfixturevalue("server") if request.param == "remote" else None

    def put(name, data):
        if server:
            server.files[name] = data
            return f"{server.url}/{name}"
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return put
