"""Check a manifest as a Kubernetes server in strict mode would."""

import json

import jsonschema


def require_valid(manifest, test_data):
    schema = json.loads((test_data / f"kuberay/{manifest['kind'].lower()}s-v1.json").read_text())
    jsonschema.Draft7Validator(_closed(schema["properties"]["spec"])).validate(manifest["spec"])


def _closed(schema):
    """A custom resource's schema lets unknown keys through, which the server would then drop."""
    schema = {
        key: _closed(value) if key in ("items", "additionalProperties") else value for key, value in schema.items()
    }
    if "properties" in schema:
        schema |= {"properties": {key: _closed(each) for key, each in schema["properties"].items()}}
        schema.setdefault("additionalProperties", False)
    return schema
