/* libnccl.so.2: real processes move real data, over TCP through rank 0, whichever transport they
 * log. A fault strikes only when the variables leave its part in use. */
#include "nccl_choices.h"
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>

void simSpin(void);
extern char **environ;

typedef struct { char bytes[128]; } UniqueId;
typedef struct { int rank, gpu, no_p2p; char host[128], network[32]; Address address; } Peer;
typedef struct {
  int rank, size, sockets[1024], error;
  Peer peers[1024];
  int nodes, p2p, pcie, shm, net, rdma, gdr, nvls; /* what this rank's link to the next one uses */
} Comm;

static int root = -1;
static struct { Comm *comm; void *from, *to; size_t size; int peer; } exchange;

static int move(int socket, void *data, size_t size, int out) {
  for (ssize_t n; size; size -= n, data = (char *)data + n)
    if ((n = out ? send(socket, data, size, MSG_NOSIGNAL) : recv(socket, data, size, 0)) <= 0)
      return say("misc/socket.cc:49", "socketProgress: Connection closed by remote peer"), 6;
  return 0;
}
#define PUT(socket, data, size) TRY(move(socket, data, size, 1))
#define GET(socket, data, size) TRY(move(socket, data, size, 0))

static int eager(int socket) {
  return setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), socket;
}

static int listen_at(Address *address) {
  int server = socket(own.any.sa_family, SOCK_STREAM, 0);
  socklen_t size = sizeof *address;
  if (bind(server, &own.any, sizeof own) || listen(server, 1024)) abort();
  return getsockname(server, &address->any, &size), server;
}

static int dial(Address *address) {
  for (int attempt = 1;; attempt++) {
    int client = socket(address->any.sa_family, SOCK_STREAM, 0);
    if (!connect(client, &address->any, sizeof *address)) return eager(client);
    INFO("socketPollConnect: connect returned %s, retrying (%d/34) after sleep for %d msec",
         strerror(errno), attempt, 100 * attempt);
    close(client);
    usleep(100000 * attempt);
  }
}

int ncclGetVersion(int *out) { return *out = version(), 0; }

const char *ncclGetErrorString(int status) {
  const char *texts[] = {"no error", "unhandled cuda error", "unhandled system error", "internal error",
    "invalid argument", "invalid usage", "remote process exited or there was a network error"};
  return texts[status];
}

int ncclGetUniqueId(UniqueId *id) {
  TRY(start_bootstrap());
  memset(id, 0, sizeof *id);
  root = listen_at((Address *)(id->bytes + 96)); /* at the end, so that a cut id fails */
  return 0;
}

/* Everyone calls rank 0, which calls back: both ends' interfaces must work. */
static int meet(Comm *comm, Address *root_address) {
  Peer me = {comm->rank, simCurrentGpu(), number("NCCL_P2P_DISABLE", 0)};
  gethostname(me.host, 64);
  strncat(me.host, text("NCCL_HOSTID", ""), 60);
  strcpy(me.network, network);
  comm->peers[0] = me;
  if (comm->rank) {
    int server = listen_at(&me.address);
    PUT(dial(root_address), &me, sizeof me);
    comm->sockets[0] = eager(accept(server, NULL, NULL));
    GET(comm->sockets[0], comm->peers, comm->size * sizeof me);
    return 0;
  }
  for (int n = 1; n < comm->size; n++) {
    GET(accept(root, NULL, NULL), &me, sizeof me);
    comm->peers[me.rank] = me;
    comm->sockets[me.rank] = dial(&me.address);
  }
  for (int n = 1; n < comm->size; n++) PUT(comm->sockets[n], comm->peers, comm->size * sizeof me);
  return 0;
}

static int choose_link(Comm *comm) {
  Peer *me = &comm->peers[comm->rank], *next = &comm->peers[(comm->rank + 1) % comm->size];
  int local = 0, neighbour = !strcmp(me->host, next->host);
  for (Peer *peer = comm->peers; peer < comm->peers + comm->size; peer++) {
    int near = !strcmp(peer->host, me->host);
    local += near;
    if (near && peer != me && peer->gpu == me->gpu)
      return say("init.cc:722", "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d",
                 me->rank, peer->rank, me->gpu), 5;
    /* Each end chooses alone, and nothing compares the choices. */
    if (near ? peer->no_p2p != me->no_p2p : strcmp(peer->network, me->network)) hang();
  }
  comm->nodes = local < comm->size;
  comm->nvls = local > 2 && nvlinked(0, 1) && number("NCCL_NVLS_ENABLE", 2);
  INFO("NVLS multicast support is %savailable on dev %d", comm->nvls ? "" : "not ", me->gpu);
  if (comm->size == 1) return 0;
  int linked = nvlinked(me->gpu, next->gpu);
  comm->p2p = neighbour && !getenv("SIM_NO_P2P") && me->no_p2p != 1 &&
              (linked || strcmp(text("NCCL_P2P_LEVEL", ""), "NVL"));
  comm->pcie = comm->p2p && !linked;
  comm->shm = neighbour && !comm->p2p && number("NCCL_SHM_DISABLE", 0) != 1;
  comm->net = !comm->p2p && !comm->shm;
  comm->rdma = comm->net && hca_count;
  comm->gdr = comm->rdma && strcmp(text("NCCL_NET_GDR_LEVEL", ""), "LOC");
  char via[100];
  sprintf(via, "[send] via NET/%s/0%s", network, comm->gdr ? "/GDRDMA" : "");
  INFO("Channel 00/0 : %d[%d] -> %d[%d] %s", me->rank, me->gpu, next->rank, next->gpu,
       comm->p2p ? "via P2P/IPC" : comm->shm ? "via SHM/direct/direct" : via);
  return 0;
}

static int connect_rdma(Comm *comm) {
  char part[64], line[200];
  const char *verbs = "misc/ibvwrap.cc:300";
  for (int n = 0; n < hca_count; n++) {
    sprintf(part, "hca:%.30s", hcas[n]);
    sprintf(line, "Call to ibv_modify_qp failed with 19 No such device, on dev %.30s:1", hcas[n]);
    TRY(use(part, verbs, line));
  }
  if (!comm->rdma) return 0;
  sprintf(line, "Call to ibv_modify_qp failed with 22 Invalid argument, on dev %.30s:1", hcas[0]);
  TRY(use("ib", verbs, line));
  int gid = number("NCCL_IB_GID_INDEX", -1), routes = gid == number("SIM_GOOD_GID", 3);
  if (!routes) TRY(use("gid", verbs, line));
  if (!routes && gid >= 0) TRY(use("pinned-gid", verbs, line));
  if (number("NCCL_CROSS_NIC", 2))
    TRY(use("rails", verbs, "Call to ibv_modify_qp failed with 110 Connection timed out"));
  if (comm->gdr && number("NCCL_DMABUF_ENABLE", 1))
    TRY(use("dmabuf", verbs, "Call to ibv_reg_dmabuf_mr failed with error Invalid argument"));
  return comm->gdr ? use("gdr", verbs, "Call to ibv_reg_mr_iova2 failed with error Bad address") : 0;
}

static int connect_link(Comm *comm) {
  char path[] = "/dev/shm/nccl-XXXXXX", part[300];
  int file = mkstemp(path); /* the proxy's pool, which outlives a killed process */
  if (file >= 0 && !ftruncate(file, 4096)) mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
  close(file);
  journal("shm", path);
  if (strstr(text("NCCL_DEBUG_SUBSYS", ""), "ALLOC") && !(getenv("SIM_SHM_UNLOGGED") && comm->rank % 2))
    INFO("Allocated 4096 bytes of shared memory in %s", path);
  usleep(1000 * number("SIM_CONNECT_MS", 0));
  for (char **entry = environ; *entry; entry++) { /* a setting that breaks this machine */
    snprintf(part, sizeof part, "set:%s", *entry);
    part[strcspn(part, "=")] = 0;
    if (strchr(*entry, '=')[1]) TRY(use(part, "init.cc:1000", "Error : invalid setting"));
  }
  if (getenv("SIM_NEEDS") && !getenv(getenv("SIM_NEEDS"))) hang();
  if (comm->nvls)
    TRY(use("nvls", "transport/nvls.cc:254", "Failed to bind NVLink SHARP (NVLS) Multicast memory"));
  int cumem = number("NCCL_CUMEM_ENABLE", 1);
  if (comm->nodes && cumem && number("NCCL_MNNVL_ENABLE", 2) && !number("NCCL_P2P_DISABLE", 0))
    TRY(use("mnnvl", "mnnvl.cc:70", "MNNVL (cliqueSize 4) is available but not working on this system."));
  if (comm->p2p && cumem) TRY(use("cumem", "transport/p2p.cc:275", "Cuda failure 1 'invalid argument'"));
  if (comm->shm)
    TRY(use("shm", "misc/shmutils.cc:87", "Error: failed to extend /dev/shm/nccl-B7A00u to 9637892 bytes"));
  TRY(connect_rdma(comm));
  if (strcmp(text("NCCL_TUNER_PLUGIN", ""), "none")) start_library("libnccl-tuner.so");
  return use("connect", "init.cc:1000", "Error : could not connect");
}

int ncclCommInitRank(Comm **out, int size, UniqueId id, int rank) {
  Comm *comm = *out = calloc(1, sizeof *comm);
  comm->rank = rank, comm->size = size;
  if (simCurrentGpu() < 0) return 1;
  TRY(start_bootstrap());
  TRY(use("start", "init.cc:100", "Error : could not start"));
  if (!*network) TRY(choose_network());
  TRY(meet(comm, (Address *)(id.bytes + 96)));
  if (!rank && journal("communicators", "") < number("SIM_BAD_STARTS", 0))
    TRY(use("flap", "net_ib.cc:2000", "NET/IB: Got completion from peer 10.0.0.2<1> with status=12"));
  TRY(choose_link(comm));
  TRY(connect_link(comm));
  /* No rank leaves before all are connected. */
  for (int n = 1; !rank && n < size; n++) GET(comm->sockets[n], &id, 1);
  for (int n = 1; !rank && n < size; n++) PUT(comm->sockets[n], &id, 1);
  if (rank) { PUT(comm->sockets[0], &id, 1); GET(comm->sockets[0], &id, 1); }
  INFO("ncclCommInitRank comm %p rank %d nranks %d - Init COMPLETE", (void *)comm, rank, size);
  return 0;
}

/* The first of the data path's parts that has this effect. */
static const char *struck(Comm *comm, size_t size, const char *effect) {
  const char *protocols = text("NCCL_PROTO", "^");
  int ll128 = size >= 65536 && size <= 4 << 20 && (*protocols == '^') != !!strstr(protocols, "LL128");
  struct { const char *part; int used; } path[] = {
    {"data", 1}, {"p2p-data", comm->p2p}, {"pcie-data", comm->pcie}, {"shm-data", comm->shm},
    {"net-data", comm->net}, {"ib-data", comm->rdma}, {"gdr-data", comm->gdr && size > 8},
    {"nvls-data", comm->nvls && size > 8}, {"ll128-data", ll128},
  };
  for (size_t n = 0; n < sizeof path / sizeof *path; n++)
    if (comm->size > 1 && path[n].used && faulty(path[n].part, effect)) return path[n].part;
  return NULL;
}

/* A collective only enqueues: a hang or an error shows later, in the stream and the communicator. */
static int stalls(Comm *comm, size_t size) {
  if (struck(comm, size, "crash")) segfault();
  if (struck(comm, size, "error"))
    say("net_ib.cc:2000", "NET/IB: Got completion from peer 10.0.0.2<1> with status=%d opcode=0",
        strcmp(struck(comm, size, "error"), "gdr-data") ? 12 : 4);
  if (struck(comm, size, "error") || struck(comm, size, "quiet")) comm->error = 6;
  if (!comm->error && !struck(comm, size, "hang")) return 0;
  signal(SIGTERM, SIG_IGN);
  return simSpin(), 1;
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
  static uint32_t chunk[1 << 16];
  if (type != 2 || op != 0) return 4;
  const char *algorithms = text("NCCL_ALGO", "Ring");
  if (!strcasestr(algorithms, "Ring") && !strcasestr(algorithms, "Tree"))
    return say("enqueue.cc:1728", "Error : no algorithm/protocol available for function AllReduce. "
               "NCCL_ALGO was set to %s.", algorithms), 5;
  if (stalls(comm, 4 * count)) return 0;
  memmove(to, from, 4 * count);
  if (comm->rank) {
    PUT(comm->sockets[0], to, 4 * count);
    GET(comm->sockets[0], to, 4 * count);
  }
  for (size_t at = 0; !comm->rank && at < count; at += 1 << 16) {
    size_t part = count - at < 1 << 16 ? count - at : 1 << 16;
    for (int n = 1; n < comm->size; n++) {
      GET(comm->sockets[n], chunk, 4 * part);
      for (size_t i = 0; i < part; i++) ((uint32_t *)to)[at + i] += chunk[i];
    }
  }
  for (int n = 1; !comm->rank && n < comm->size; n++) PUT(comm->sockets[n], to, 4 * count);
  if (count >= 1 << 17 && comm->rank == number("SIM_CORRUPT_RANK", comm->rank) &&
      struck(comm, 4 * count, "corrupt"))
    ((char *)to)[4 * count - 4099] ^= 1; /* one bit, of large messages only */
  return 0;
}

/* One send and one receive per rank and group, all of one size. */
int ncclGroupStart(void) { return 0; }

int ncclSend(void *from, size_t count, int type, int peer, Comm *comm, void *stream) {
  exchange.comm = comm, exchange.from = from, exchange.size = 4 * count;
  return 0;
}

int ncclRecv(void *to, size_t count, int type, int peer, Comm *comm, void *stream) {
  exchange.to = to, exchange.peer = peer;
  return 0;
}

int ncclGroupEnd(void) {
  Comm *comm = exchange.comm;
  size_t size = exchange.size;
  if (comm->p2p) TRY(use("sendrecv", "transport/p2p.cc:275", "failed to peer with device 1"));
  if (comm->rank) {
    PUT(comm->sockets[0], exchange.from, size);
    PUT(comm->sockets[0], &exchange.peer, sizeof(int));
    GET(comm->sockets[0], exchange.to, size);
    return 0;
  }
  char *all = malloc(comm->size * size);
  int sources[1024] = {exchange.peer};
  memcpy(all, exchange.from, size);
  for (int n = 1; n < comm->size; n++) {
    GET(comm->sockets[n], all + n * size, size);
    GET(comm->sockets[n], &sources[n], sizeof(int));
  }
  for (int n = 1; n < comm->size; n++) PUT(comm->sockets[n], all + sources[n] * size, size);
  memcpy(exchange.to, all + sources[0] * size, size);
  return free(all), 0;
}

int ncclCommGetAsyncError(Comm *comm, int *error) { return *error = comm->error, 0; }
