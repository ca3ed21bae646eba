"""Which of the server's environment variables its runs inherit.

Any other variable, the database's URL included, reaches a run only if compute.env or compute.secrets names it.
The list names whole variables, since a family such as `AZURE_*` also holds credentials.
"""

from collections.abc import Mapping

from outlast.server.config import ServerConfig
from outlast.system.machine import usable_cores
from outlast.system.secrets import looks_secret

_ALLOWED_BY_USE = {
    "the system": """PATH HOME USER LOGNAME TZ TMPDIR LANG LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_NUMERIC LC_TIME
        XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR VIRTUAL_ENV PYTHONPATH LD_LIBRARY_PATH CC""",
    "the network": """HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy SSL_CERT_FILE SSL_CERT_DIR
        REQUESTS_CA_BUNDLE CURL_CA_BUNDLE DO_NOT_TRACK""",
    "outlast": "OUTLAST_CACHE OUTLAST_HOST OUTLAST_STORAGE_PATIENCE",
    "the hub": """HF_HOME HF_ENDPOINT HF_HUB_CACHE HF_HUB_OFFLINE HF_HUB_DISABLE_TELEMETRY HF_HUB_DISABLE_XET
        HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT HF_XET_CACHE HF_DATASETS_CACHE HF_DATASETS_OFFLINE
        HF_UPDATE_DOWNLOAD_COUNTS""",
    "torch": """TORCH_HOME TORCH_COMPILE_DISABLE TORCH_CUDA_ARCH_LIST TORCH_EXTENSIONS_DIR PYTORCH_ALLOC_CONF
        PYTORCH_CUDA_ALLOC_CONF CUDA_HOME CUDA_PATH CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_DEVICE_MAX_CONNECTIONS
        CUDA_MODULE_LOADING OMP_NUM_THREADS OMP_PLACES OMP_PROC_BIND MKL_NUM_THREADS MKL_CBWR""",
    "collectives": """GLOO_SOCKET_IFNAME NCCL_CONF_FILE NCCL_DEBUG NCCL_DEBUG_SUBSYS NCCL_SOCKET_IFNAME NCCL_NET
        NCCL_NET_PLUGIN NCCL_NET_GDR_LEVEL NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_IB_TIMEOUT NCCL_ALGO
        NCCL_PROTO NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_NVLS_ENABLE NCCL_CROSS_NIC NCCL_TOPO_FILE""",
    "launchers": """SLURM_CONF RAY_ADDRESS RAY_AUTH_MODE RAY_TMPDIR RAY_USAGE_STATS_ENABLED KUBECONFIG
        KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_PORT MODAL_CONFIG_PATH MODAL_ENVIRONMENT MODAL_PROFILE
        MODAL_SERVER_URL MODAL_IMAGE_BUILDER_VERSION""",
    "buckets": """AWS_REGION AWS_DEFAULT_REGION AWS_ENDPOINT AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_CA_BUNDLE
        AWS_PROFILE AWS_DEFAULT_PROFILE AWS_CONFIG_FILE AWS_ROLE_ARN AWS_SKIP_SIGNATURE AWS_EC2_METADATA_DISABLED
        AWS_VIRTUAL_HOSTED_STYLE_REQUEST AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ENDPOINT AZURE_ENDPOINT
        AZURE_CONFIG_DIR AZURE_USE_AZURE_CLI AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_AUTHORITY_HOST""",
    "trackers": "WANDB_MODE WANDB_BASE_URL WANDB_ENTITY WANDB_PROJECT WANDB_DIR WANDB_ERROR_REPORTING",
}
ALLOWED = frozenset(name for names in _ALLOWED_BY_USE.values() for name in names.split())


def environment_for_runs(config: ServerConfig, server_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of a run's process: the allowed variables, and the administrator's secrets."""
    launcher = config.settings.get("compute", {}).get("launcher", "local")
    inherited = {*ALLOWED, *config.secrets} - set(withheld_variables(config, server_environment))
    if launcher == "modal":
        inherited |= {"MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET"}  # These submit the job, and do not reach its container.
    environment = {name: value for name, value in server_environment.items() if name in inherited}
    if launcher in ("kubernetes", "modal", "ray") and "HF_TOKEN" not in config.secrets:
        # Otherwise the token of the server's own sign-in to the hub would be sent to every member's job.
        environment["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    if launcher == "local":
        cores_per_slot = max(usable_cores() // config.slots, 1)
        environment.setdefault("OMP_NUM_THREADS", str(cores_per_slot))
    return environment


def withheld_variables(config: ServerConfig, server_environment: Mapping[str, str]) -> list[str]:
    """Return the allowed variables that runs do not get because they hold a secret, such as a proxy's password."""
    candidates = (ALLOWED & server_environment.keys()) - set(config.secrets)
    return sorted(name for name in candidates if looks_secret(name, server_environment[name]))
