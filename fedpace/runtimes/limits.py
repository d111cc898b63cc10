"""The sizes and times that both ends of the gRPC stream keep to."""

MESSAGE_LIMIT = 512 * 2**20
FRAME_BYTES = 2**20
HEADER_LIMIT = 64 * 2**20
METADATA_LIMIT = 16 * 2**10
NODE_LIMIT = 1000

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", MESSAGE_LIMIT),
    ("grpc.max_receive_message_length", MESSAGE_LIMIT),
    ("grpc.absolute_max_metadata_size", METADATA_LIMIT),
    # Left to itself, gRPC widens its window until it buffers a whole model for each node.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * FRAME_BYTES),
    # A frozen or unreachable peer answers no ping, so either side gives it up within 15 s.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # Two servers must not share a port.
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    # A fresh channel then tries at once, without an earlier one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
