"""Limits on nodes, sizes and times, and the gRPC options that both ends of a stream use."""

MESSAGE_LIMIT = 512 * 2**20
FRAME_BYTES = 2**20
HEADER_LIMIT = 64 * 2**20
METADATA_LIMIT = 16 * 2**10
NODE_LIMIT = 1000
DEFAULT_NODES = 4

HEARTBEAT_SECONDS = 2
# A peer that is silent for this long is pinged, and dropped unless it answers in PING_SECONDS.
SILENCE_SECONDS = 12
PING_SECONDS = 5
# The shutdown message queues behind up to 4 frames, which take 6 minutes at 100 kbit/s.
SHUTDOWN_SECONDS = 600

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", MESSAGE_LIMIT),
    ("grpc.max_receive_message_length", MESSAGE_LIMIT),
    ("grpc.absolute_max_metadata_size", METADATA_LIMIT),
    # By default gRPC widens its window until it buffers a whole model for each node.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * FRAME_BYTES),
    ("grpc.keepalive_time_ms", 1000 * SILENCE_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_SECONDS),
    # This becomes TCP's user timeout, which ends a connection that is too full to take the ping.
    ("grpc.keepalive_timeout_ms", 1000 * (SILENCE_SECONDS + PING_SECONDS)),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # Two servers must not share a port.
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    # A fresh channel then tries at once, without an earlier one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
