"""The part of Label Studio 1.23 that instep and its tests use, with the real one's habits."""

import itertools
import re
from datetime import datetime

from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException

LEGACY_TOKEN = "0123456789abcdef0123456789abcdef01234567"


def page_of(items):
    number, size = (int(request.args.get(key, 1)) for key in ("page", "page_size"))
    size = size if "page_size" in request.args else 100
    if number > 1 and (number - 1) * size >= len(items):
        abort(404, "Invalid page.")
    return items[(number - 1) * size : number * size]


def only(fields, value):
    """`include` applies to annotations too."""
    kept = {key: each for key, each in value.items() if not fields or key in fields}
    if "annotations" in kept:
        kept["annotations"] = [only(fields, each) for each in kept["annotations"]]
    return kept


def label_studio(queued=None):
    """`queued` has the statuses that an import goes through, as in the editions that queue it."""
    waiting = []
    app, numbers = Flask(__name__), itertools.count(1)
    projects, tasks, annotations = {}, {}, {}
    accepted = {f"Token {LEGACY_TOKEN}"}
    app.register_error_handler(HTTPException, lambda e: ({"detail": e.description}, e.code))

    def add(table, **fields):
        id = next(numbers)
        table[id] = {"id": id, "updated_at": datetime.now().isoformat(), **fields}
        return table[id]

    @app.before_request
    def authorise():
        if "refresh" not in request.path and request.headers.get("Authorization") not in accepted:
            abort(401, "Invalid token.")

    app.post("/api/token/")(lambda: {"token": "a.personal.token"})

    @app.post("/api/token/refresh/")
    def refresh():
        if request.json["refresh"] != "a.personal.token":
            abort(401, "Token is invalid")
        accepted.add(f"Bearer {(access := f'an.access.{next(numbers)}')}")
        return {"access": access}

    @app.route("/api/projects/", methods=["GET", "POST"])
    def all_projects():
        if request.method == "POST":
            return add(projects, **request.json), 201
        alike = [each for each in projects.values() if request.args["title"] in each["title"]]
        return {"count": len(alike), "results": page_of(alike[::-1])}

    @app.patch("/api/projects/<int:id>/")
    def change_project(id):
        projects[id].update(request.json)
        return projects[id]

    @app.post("/api/projects/<int:id>/import")
    def import_tasks(id):
        keys = re.findall(r'value="\$(\w+)"', projects[id]["label_config"])
        if any(key not in task["data"] for task in request.json for key in keys):
            return {"validation_errors": {"non_field_errors": ["key is expected"]}}, 400
        if queued:
            waiting.append((request.json, iter(queued)))
            return {"import": len(waiting) - 1}, 201
        return {"task_ids": store(id, request.json)}, 201

    def store(id, batch):
        defaults = {"predictions": [], "overlap": projects[id].get("maximum_annotations", 1)}
        return [add(tasks, project=id, **{**defaults, **each})["id"] for each in batch]

    @app.get("/api/projects/<int:id>/imports/<int:number>/")
    def import_status(id, number):
        batch, statuses = waiting[number]
        if (status := next(statuses)) == "completed":
            store(id, batch)
        return {"status": status, "error": "too large" if status == "failed" else None}

    @app.get("/api/tasks/")
    def list_tasks():
        own = [each for each in tasks.values() if each["project"] == int(request.args["project"])]
        fields, listed = request.args.get("include", "").replace(",", " ").split(), []
        for task in page_of(own):
            given = [each for each in annotations.values() if each["task"] == task["id"]]
            listed.append(only(fields, {**task, "annotations": given}))
        return {"total": len(own), "tasks": listed}

    @app.post("/api/tasks/<int:id>/annotations/")
    def annotate(id):
        return add(
            annotations, task=id, **{"was_cancelled": False, "completed_by": 1, **request.json}
        ), 201

    @app.route("/api/annotations/<int:id>/", methods=["PATCH", "DELETE"])
    def change_annotation(id):
        if request.method == "DELETE":
            return annotations.pop(id)
        annotations[id].update(request.json, updated_at=datetime.now().isoformat())
        return annotations[id]

    return app
