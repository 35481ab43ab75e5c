"""Plain HTTP requests to loopback, whatever proxy the environment names."""

import http.client


def request(address: str, method: str, path: str, timeout: float = 60) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(address, timeout=timeout)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def answers_ok(address: str, path: str) -> bool:
    try:
        return request(address, "GET", path, timeout=5)[0] == 200
    except (OSError, http.client.HTTPException):
        return False
