"""The binary form of requests and answers: the JSON, then each tensor's bytes, with nothing between."""

MEDIA_TYPE = "application/x-tensorwire"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
SEQUENCE_HEADER = "Tensorwire-Sequence"
AFTER_HEADER = "Tensorwire-After"
UNANSWERED_HEADER = "Tensorwire-Unanswered"
