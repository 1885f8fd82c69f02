"""`instep label`: serves the labelling page until it is interrupted."""

import getpass
import socket
import sys
from pathlib import Path

from instep.active._labelling.sheet_folder import Folder
from instep.active._people import needs_extra


def serve(folder: Path, port: int) -> int:
    folder = folder.absolute()
    try:
        with needs_extra("the page"):
            from instep.active._labelling.page.server import listen

        has_sheets = bool(Folder(folder).numbers())
        server, token = listen(folder, port)
    except (ModuleNotFoundError, OSError) as error:
        print(f"instep label: {error}", file=sys.stderr)
        return 1
    port = server.effective_port
    print(
        f"Label the samples of {folder} at\n"
        f"  http://127.0.0.1:{port}/{token}/\n"
        "From another machine, first run\n"
        f"  ssh -N -L {port}:127.0.0.1:{port} {_user()}@{socket.gethostname()}\n"
        + "That folder has no sheet yet. The page will show the first when it comes.\n"
        * (not has_sheets)
        + "Each answer is saved at once. Ctrl+C ends this.",
        flush=True,
    )
    server.run()
    return 0


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "USER"
