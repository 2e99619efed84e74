"""Downloads, from a hub on loopback that has nothing."""

import os
import subprocess
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread


def test_a_timeout_of_years_still_reaches_the_hub(tmp_path):
    program = "import engines.hub, huggingface_hub; huggingface_hub.hf_hub_download('some/model', 'config.json')"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        Thread(target=hub.handle_request, daemon=True).start()
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1000000000",
            "HF_HUB_OFFLINE": "0",
        }
        result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=60)
    assert "404 File not found" in result.stderr
