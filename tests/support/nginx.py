"""A real nginx, on a free loopback port."""

import signal

from tests.support.programs import need
from tests.support.servers import AS_ROOT, Server


class Nginx(Server):
    """`location` is a block from the manual. Its port 8000 becomes that of `site`."""

    stop_signal = signal.SIGTERM

    def __init__(self, location, site):
        super().__init__()
        self.location = location.replace("8000", str(site.port))

    def command(self):
        temporary = "".join(
            f"{kind}_temp_path tmp;"
            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        server = f"server {{ listen 127.0.0.1:{self.port}; {self.location} }}"
        (self.dir / "conf").write_text(
            f"{'user root;' * AS_ROOT} daemon off; pid pid; events {{ worker_connections 4096; }} "
            f"http {{ access_log access.log; {temporary} {server} }}"
        )
        return [need("nginx"), "-p", self.dir, "-c", "conf", "-e", "stderr"]
