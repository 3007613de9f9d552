/* The service thread. It reports to the launcher, carries out its moves, and tidies up.
 *
 * It holds no lock while it waits for the launcher, and without one it only tidies.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "interposer.h"

#define IDLE_PAUSE_US 100000
#define PINNING_PAUSE_US 20000
#define CACHE_LIFE_NS (1000 * MILLISECOND_NS)
#define LONGEST_TIDYING_NS (10 * MILLISECOND_NS) /* the lock is held meanwhile */
#define MOST_MOVES (1 << 20)

static atomic_int launcher = -1;
static int ledger_fd = -1;

static bool send_all(const void *bytes, size_t size) {
    for (ssize_t sent = 0; size; bytes = (const char *)bytes + sent, size -= (size_t)sent)
        if ((sent = send(launcher, bytes, size, MSG_NOSIGNAL)) <= 0) return false;
    return true;
}

static bool receive_all(void *bytes, size_t size) {
    for (ssize_t got = 0; size; bytes = (char *)bytes + got, size -= (size_t)got)
        if ((got = recv(launcher, bytes, size, 0)) <= 0) return false;
    return true;
}

void service_forget(void) {
    int fd = atomic_exchange(&launcher, -1);
    if (fd >= 0) close(fd);
}

/* Anyone could have taken an abstract name after its owner died. */
static bool is_trusted(int fd) {
    struct ucred peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
           (peer.uid == geteuid() || peer.uid == 0);
}

int connect_to(const char *name, int type) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + !is_hosted(name), name, length);
    socklen_t address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
    if (fd >= 0 && !connect(fd, (struct sockaddr *)&address, address_size) &&
        (is_hosted(name) || is_trusted(fd)))
        return fd;
    if (fd >= 0) close(fd);
    return -1;
}

static bool hand_over(int fd) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {
        .msg_iov = &(struct iovec){"", 1},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    return sendmsg(launcher, &message, MSG_NOSIGNAL) == 1;
}

static void call_launcher(void) {
    if (ledger_fd >= 0 && settings.launcher) launcher = connect_to(settings.launcher, SOCK_STREAM);
    if (launcher >= 0 && !hand_over(ledger_fd)) service_forget();
}

/* Takes the hits out of the pages. A view runs on into the next, as an expandable segment does. */
static uint32_t report_pages(struct device *device, struct page_report *reports) {
    uint32_t count = 0;
    uint64_t open_end = 0;
    for (const struct range *range = ranges; range < ranges + range_count; range++) {
        struct area *area = range->area;
        if (area->device != device || area->kind == AREA_CACHED || range->start != area->shown)
            continue;
        if (area->kind != AREA_HANDLE) open_end = 0;
        for (size_t index = 0; index < area->page_count; index++) {
            struct page *page = &area->pages[index];
            if (page->claimed) continue;
            uint64_t address = range->start + index * device->page_size;
            reports[count++] = (struct page_report){
                address,    (uint32_t)page_bytes(area, index), page->hits,         page->tail_hits,
                page->tier, address != open_end,               page->last_hit > 0, 0,
            };
            page->hits = page->tail_hits = 0;
            open_end = address + page_bytes(area, index);
        }
        if (area->kind != AREA_HANDLE) open_end = 0;
    }
    return count;
}

static bool send_survey(struct device *device) {
    if (!enter_unless_exiting()) return false;
    struct page_report *reports = calloc(device->mapped_bytes / OVS_GRANULE + 1, sizeof *reports);
    struct survey survey = {
        .device = (uint32_t)device->ordinal,
        .page_count = reports ? report_pages(device, reports) : 0,
        .room_bytes = fast_room(device, false) + cached_fast_bytes(device),
        .dropped_moves = device->account->dropped_moves,
    };
    device->has_news = false;
    if (device->loose_bytes) resume_sampling();
    leave(CUDA_SUCCESS);
    bool sent = send_all(&survey, sizeof survey) &&
                send_all(reports, survey.page_count * sizeof *reports);
    free(reports);
    return sent;
}

static bool follow_orders(struct device *device, struct orders *orders) {
    if (!receive_all(orders, sizeof *orders) || orders->move_count > MOST_MOVES) return false;
    if (!orders->move_count) return true;
    struct move *moves = calloc(orders->move_count, sizeof *moves);
    bool going_on = moves && receive_all(moves, orders->move_count * sizeof *moves) &&
                    enter_unless_exiting();
    if (going_on) {
        move_pages(device, moves, orders->move_count, orders->drain_ms, false);
        leave(CUDA_SUCCESS);
    }
    free(moves);
    return going_on;
}

/* Host pages that moves left in the pool go once a second has passed without a move, unless a
 * tenant may need them. */
static void tidy(struct device *device, uint64_t now) {
    static uint64_t moved_pages[OVS_MOST_DEVICES], moved_at[OVS_MOST_DEVICES];
    int ordinal = device->ordinal;
    if (moved_pages[ordinal] != device->account->moved_pages) moved_at[ordinal] = now;
    moved_pages[ordinal] = device->account->moved_pages;
    cache_expire(device, excess(now, CACHE_LIFE_NS));
    if (now - moved_at[ordinal] <= CACHE_LIFE_NS) return;
    uint64_t kept = lease_at_stake(device), left = device_counters(device).pool_bytes;
    while (left > kept && now_ns() - now < LONGEST_TIDYING_NS) {
        left = kept + excess(left - kept, device->page_size);
        ovs_pool_trim(device->space, left);
    }
}

/* While the tenant works, so that neither it nor the next in turn waits for the pinning. */
static bool back_pledge(struct device *device) {
    if (!lease_pledges()) return false;
    return pin_ahead(device, lease_at_stake(device), now_ns() + LONGEST_TIDYING_NS);
}

static void *serve(void *unused) {
    struct orders orders = {.eager = true};
    while (enter_unless_exiting()) {
        struct device *due[OVS_MOST_DEVICES];
        size_t due_count = 0;
        bool spills = false, pins = false;
        frees_collect();
        FOR_EACH_DEVICE(device) {
            tidy(device, now_ns());
            pins |= back_pledge(device);
            spills |= device->loose_bytes > 0;
            if (orders.eager || (device->loose_bytes && device->has_news && !is_held()))
                due[due_count++] = device;
        }
        if (!spills && !lease_samples()) stop_sampling();
        leave(CUDA_SUCCESS);

        if (launcher < 0 && is_hosted(settings.launcher)) call_launcher();
        for (size_t i = 0; i < due_count && launcher >= 0; i++)
            if (!send_survey(due[i]) || !follow_orders(due[i], &orders)) service_forget();
        bool busy = launcher >= 0 && orders.pause_us && (spills || orders.eager);
        uint32_t pause = busy ? orders.pause_us : pins ? PINNING_PAUSE_US : IDLE_PAUSE_US;
        nanosleep(&(struct timespec){pause / 1000000, pause % 1000000 * 1000}, NULL);
    }
    return unused;
}

void service_start(int fd) {
    ledger_fd = fd;
    call_launcher();
    start_thread(serve);
}
