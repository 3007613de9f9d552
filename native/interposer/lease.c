/* This file is a tenant's quota client. It reports the process's usage to the tenant's agent, and
 * evicts or promotes pages to keep within the grant that comes back. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "interposer.h"

#define BUSY_TICK_MS 10
#define IDLE_TICK_MS 100
#define HEARTBEAT_NS (250 * MILLISECOND_NS)
#define RETRY_NS (5 * MILLISECOND_NS)
#define COUNTERS_PERIOD_NS (100 * MILLISECOND_NS)
/* These timeouts are for an agent that does not answer. The daemon gives up on a tenant sooner. */
#define TIMEOUT_NS ((uint64_t)3000 * MILLISECOND_NS)
#define FIRST_TIMEOUT_NS ((uint64_t)30000 * MILLISECOND_NS)

static struct device *leased;
static atomic_int agent = -1;
static int wake_fd = -1;
static uint64_t user_budget; /* This is the budget that the user set. */
static struct grant grant = {.host_limit = UINT64_MAX};
static uint64_t asks, asked_at, wanted, wanted_fixed;
static uint64_t stall_ns, retry_at;
static bool is_active, agent_is_silent, may_promote;

bool lease_is_contested(void) { return grant.contested; }
bool lease_is_running(void) { return !leased || (is_active && !is_paused()); }
uint64_t lease_host_limit(void) { return grant.host_limit; }
uint64_t lease_pinned_by_others(void) { return grant.pinned_by_others; }
bool lease_yields_guarantee(void) { return grant.yielded; }

uint64_t lease_loan_bytes(const struct device *device, uint64_t more) {
    if (device != leased) return 0;
    return sub_or_zero(device_counters(device).fast_bytes + more, grant.guaranteed + grant.yielded);
}

uint64_t lease_evictable_bytes(const struct device *device) {
    return device == leased ? sub_or_zero(device_counters(device).fast_bytes, grant.guaranteed) : 0;
}

uint64_t lease_available(const struct device *device) {
    if (device != leased) return UINT64_MAX;
    ovs_counters counters = device_counters(device);
    return sub_or_zero(grant.guaranteed + grant.yielded + counters.pool_bytes, counters.fast_bytes);
}

static uint64_t fixed_bytes(void) {
    return leased->stats->unpaged_bytes + device_counters(leased).ring_bytes;
}

/* --- These functions send usage and receive grants. --- */

static struct usage sent;
static uint64_t sent_at;

static void send_usage(const struct usage *usage) {
    if (send(agent, usage, sizeof *usage, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) return;
    sent = *usage;
    sent_at = now_ns();
}

/* Report during a move, so that another tenant's pages can arrive while the rest of ours leave, and
 * so that a long move is not taken for silence. */
static void report_progress(uint64_t fast) {
    bool has_paid = fast < sent.resident && sent.holding > grant.budget;
    bool is_due = has_paid || now_ns() - sent_at >= COUNTERS_PERIOD_NS;
    if (agent < 0 || !is_due || sent.serial != grant.serial) return;
    struct usage usage = sent;
    usage.spilled = sub_or_zero(sent.spilled + sent.resident, fast);
    usage.resident = fast;
    usage.holding = grant.budget + sub_or_zero(fast, grant.budget);
    send_usage(&usage);
}

void lease_report(void) {
    static uint64_t working, spillable, measured_at;
    if (agent < 0) return;
    const struct device_stats *stats = leased->stats;
    ovs_counters counters = device_counters(leased);
    uint64_t now = now_ns(), fixed = stats->unpaged_bytes + counters.ring_bytes;
    uint64_t cached_slow = leased->spilled_bytes - stats->spilled_bytes;
    uint64_t demand = min_u64(user_budget, leased->mapped_bytes - cached_slow + fixed + wanted);
    if (demand != sent.demand || now - measured_at >= HEARTBEAT_NS) {
        working = grant.contested ? working_bytes(leased) + fixed + wanted : demand;
        spillable = counters.slow_bytes - counters.pool_bytes + host_available(leased);
        measured_at = now;
    }
    bool is_gaining = may_promote || grant.promised > grant.budget;
    struct usage usage = {
        .serial = grant.serial,
        .asks = asks,
        .active = is_active,
        .filling = is_paused() && stats->spilled_bytes && is_gaining,
        .holding = grant.budget + sub_or_zero(counters.fast_bytes, grant.budget),
        .resident = counters.fast_bytes,
        .demand = demand,
        .working = min_u64(working, demand),
        .fixed = fixed + wanted_fixed,
        .repayable = has_ungated_calls() ? 0 : counters.slow_bytes - cached_slow,
        .spilled = stats->spilled_bytes,
        .pinned = counters.slow_bytes,
        .spillable = has_ungated_calls() ? stats->spilled_bytes : spillable,
        .traffic = counters.promoted_bytes + counters.demoted_bytes + stats->staged_bytes,
        .stall_ns = stall_ns + counters.stall_ns,
        .moving_ns = leased->moving_ns,
    };
    bool has_changes = memcmp(&usage, &sent, offsetof(struct usage, spillable));
    bool has_new_counters = memcmp(&usage.traffic, &sent.traffic, 3 * sizeof usage.traffic) &&
                       now - sent_at >= COUNTERS_PERIOD_NS;
    if (has_changes || has_new_counters || now - sent_at >= HEARTBEAT_NS) send_usage(&usage);
}

static void apply_grant(struct grant new) {
    new.budget = min_u64(new.budget, user_budget);
    new.promised = min_u64(new.promised, user_budget);
    may_promote |= new.budget > grant.budget;
    if (new.budget < device_counters(leased).fast_bytes) may_promote = false;
    if (new.held) pause_set(true);
    grant = new;
    agent_is_silent = false;
    ovs_set_budget(leased->space, leased->stats->budget_bytes = grant.budget);
    leased->has_changes = true;
}

void lease_forget(void) {
    int fd = atomic_exchange(&agent, -1);
    if (fd >= 0) close(fd);
}

/* Fall back to the guarantee, since without the agent nobody could recall a loan. */
static void lose_agent(void) {
    lease_forget();
    uint64_t kept = grant.guaranteed;
    apply_grant((struct grant){.answered = asks,
                               .budget = kept,
                               .promised = kept,
                               .guaranteed = kept,
                               .host_limit = grant.host_limit,
                               .pinned_by_others = grant.pinned_by_others});
    if (is_daemon_socket(settings.agent))
        warn_user("the daemon is away. Until it is back, this process goes on within %" PRIu64
                  " MiB.", kept / MIB);
    else
        warn_user("the link to the daemon was killed. This process goes on within %" PRIu64 " MiB.",
                  kept / MIB);
}

static bool receive_grants(void) {
    bool took = false;
    for (struct grant new; agent >= 0; took = true) {
        struct pollfd readable = {agent, POLLIN, 0};
        if (poll(&readable, 1, 0) <= 0) break;
        if (recv(agent, &new, sizeof new, MSG_DONTWAIT) == sizeof new) apply_grant(new);
        else lose_agent();
    }
    return took;
}

/* --- These functions ask for more budget. --- */

static void request_grant(void) {
    asks++;
    asked_at = now_ns();
    lease_report();
}

static bool connect_agent(void) {
    return (agent = connect_to(settings.agent, SOCK_SEQPACKET)) >= 0;
}

/* A pod may start while the daemon restarts. */
static void await_daemon_agent(void) {
    for (uint64_t start = now_ns(); agent < 0 && !connect_agent(); poll(NULL, 0, IDLE_TICK_MS)) {
        if (now_ns() - start < FIRST_TIMEOUT_NS) continue;
        lose_agent();
        return;
    }
}

static bool is_answered(void) { return grant.answered >= asks; }

/* Ask for a budget, and wait while other tenants evict pages to provide it. */
static void await_budget(uint64_t bytes, uint64_t timeout_ns) {
    if (agent < 0 || agent_is_silent) return;
    request_grant();
    for (uint64_t heard_at = now_ns(); agent >= 0 && !agent_is_silent;) {
        poll(&(struct pollfd){agent, POLLIN, 0}, 1, IDLE_TICK_MS);
        if (receive_grants()) heard_at = now_ns();
        if (is_answered() && grant.budget >= min_u64(bytes, grant.promised)) break;
        agent_is_silent = now_ns() - heard_at > timeout_ns;
        lease_report();
    }
    eventfd_write(wake_fd, 1);
}

void lease_request(struct device *device, uint64_t bytes) {
    if (device != leased) return;
    uint64_t fast = device_counters(device).fast_bytes;
    uint64_t owed_then = lease_loan_bytes(device, min_u64(bytes, sub_or_zero(user_budget, fast)));
    is_active = true;
    host_prepare(device, owed_then - lease_loan_bytes(device, 0));
    wanted = bytes;
    await_budget(fast + bytes, TIMEOUT_NS);
    wanted = 0;
}

uint64_t lease_request_unpaged(struct device *device, uint64_t bytes) {
    if (device != leased) return bytes;
    uint64_t fast = device_counters(device).fast_bytes;
    wanted = wanted_fixed = bytes;
    if (fixed_bytes() + bytes > grant.guaranteed || fast + bytes > grant.budget)
        await_budget(fast + bytes, TIMEOUT_NS);
    wanted = wanted_fixed = 0;
    return min_u64(bytes, sub_or_zero(grant.guaranteed, fixed_bytes()));
}

/* A tenant with spilled pages stays paused when it wakes. Zero-copy reads would slow its first
 * calls, and delay the moves that bring its pages back. */
void lease_wake(void) {
    is_active = true;
    if (agent < 0 || agent_is_silent) return;
    if (leased->stats->spilled_bytes) pause_set(true);
    request_grant();
    eventfd_write(wake_fd, 1);
}

/* --- These functions enforce the grant. --- */

/* Move one batch, and return whether that brought the process closer to its budget. */
static bool move_toward_budget(void) {
    uint64_t start = now_ns(), before = device_counters(leased).fast_bytes;
    /* A grant that lends out an idle quota may cross with the report that it is in use after
     * all. */
    uint64_t owes =
        min_u64(sub_or_zero(before, grant.budget), sub_or_zero(before, grant.guaranteed));
    bool is_due = owes || (may_promote && leased->stats->spilled_bytes);
    if (!is_due || start < retry_at || any_capture()) return false;
    ovs_status status = owes ? evict_to_budget(leased, owes) : promote_to_budget(leased);
    if (device_counters(leased).fast_bytes != before) return true;
    bool is_card_full = gpu_available(leased, false) < sub_or_zero(grant.budget, before);
    if (owes || status || is_card_full) retry_at = now_ns() + 4 * (now_ns() - start) + RETRY_NS;
    else may_promote = false;
    return false;
}

static void enforce_grant(void) {
    do {
        receive_grants();
        lease_report();
    } while (move_toward_budget());
    agent_is_silent |= !is_answered() && now_ns() - asked_at > TIMEOUT_NS;
    bool awaits = !is_answered() || grant.promised > grant.budget;
    pause_set(grant.held ||
              (is_paused() && awaits && !agent_is_silent && leased->stats->spilled_bytes));
}

static void tick(void) {
    static uint64_t ticked_at, looked_at;
    bool was_paused = is_paused();
    if (agent < 0 && is_daemon_socket(settings.agent) && connect_agent()) request_grant();
    enforce_grant();
    uint64_t now = now_ns(), passed = ticked_at ? now - ticked_at : 0;
    ticked_at = now;
    if (is_active && (was_paused || is_paused())) stall_ns += passed;
    else if (is_active && grant.contested) watch_working_set(passed);
    if (now - looked_at >= BUSY_TICK_MS * MILLISECOND_NS) {
        looked_at = now;
        is_active = program_is_active();
    }
    announce_spilling();
    lease_report();
}

static void *run_quota_client(void *unused) {
    while (enter_unless_exiting()) {
        tick();
        struct pollfd sources[] = {{agent, POLLIN, 0}, {wake_fd, POLLIN, 0}};
        int pause = is_active ? BUSY_TICK_MS : IDLE_TICK_MS;
        leave(CUDA_SUCCESS);
        poll(sources, 2, pause);
        eventfd_read(wake_fd, &(eventfd_t){0});
    }
    pause_set(false); /* The program's destructors may still call the driver. */
    return unused;
}

static bool is_the_leased_gpu(int ordinal) {
    CUuuid uuid;
    char digits[2 * sizeof uuid.bytes + 1];
    if (real.cuDeviceGetUuid_v2(&uuid, ordinal)) return false;
    for (size_t i = 0; i < sizeof uuid.bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", (unsigned char)uuid.bytes[i]);
    return !strcmp(digits, settings.leased_gpu);
}

void lease_open(struct device *device) {
    if (!settings.agent || !settings.leased_gpu) return;
    bool is_leased = is_the_leased_gpu(device->ordinal);
    if (is_leased) wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!is_leased || wake_fd < 0 || !(connect_agent() || is_daemon_socket(settings.agent))) {
        warn_user("this process uses GPU %d outside any quota: %s.", device->ordinal,
                  is_leased ? "its tenant has ended" : "that is not the one that the daemon chose");
        return;
    }
    leased = device;
    user_budget = device->stats->budget_bytes;
    ovs_keep_copy_windows(device->space);
    ovs_watch_moves(device->space, report_progress);
    apply_grant(grant);
    pause_enable();
    await_daemon_agent();
    await_budget(0, FIRST_TIMEOUT_NS);
    start_thread(run_quota_client);
}
