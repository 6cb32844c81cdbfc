"""Facts about one host: GPUs, libraries, interfaces, RDMA ports, limits and settings."""
