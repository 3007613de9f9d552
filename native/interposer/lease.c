/* A tenant's side of its lease: telling the agent what it uses, and keeping to the terms. */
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
#define FIGURES_NS (100 * MILLISECOND_NS)
/* The daemon gives up on a neighbour sooner. These are for an agent that does not answer. */
#define PATIENCE_NS ((uint64_t)3000 * MILLISECOND_NS)
#define FIRST_PATIENCE_NS ((uint64_t)30000 * MILLISECOND_NS)

static struct device *leased;
static atomic_int agent = -1;
static int poke = -1;
static uint64_t most; /* the user's own budget */
static struct terms terms = {.host_limit = UINT64_MAX};
static uint64_t asks, asked_at, wanted, wanted_fixed;
static uint64_t stall_ns, retry_at;
static bool is_active, is_mute, may_refill;

bool lease_samples(void) { return terms.contested; }
bool lease_lets_it_run(void) { return !leased || (is_active && !is_held()); }
uint64_t lease_host_limit(void) { return terms.host_limit; }
uint64_t lease_pinned_by_others(void) { return terms.pinned_by_others; }
bool lease_pledges(void) { return terms.pledged; }

uint64_t lease_owed(const struct device *device, uint64_t more) {
    if (device != leased) return 0;
    return excess(device_counters(device).fast_bytes + more, terms.guaranteed + terms.pledged);
}

uint64_t lease_at_stake(const struct device *device) {
    return device == leased ? excess(device_counters(device).fast_bytes, terms.guaranteed) : 0;
}

uint64_t lease_room(const struct device *device) {
    if (device != leased) return UINT64_MAX;
    ovs_counters counters = device_counters(device);
    return excess(terms.guaranteed + terms.pledged + counters.pool_bytes, counters.fast_bytes);
}

static uint64_t fixed_bytes(void) {
    return leased->account->unpaged_bytes + device_counters(leased).ring_bytes;
}

/* --- Messages. --- */

static struct usage sent;
static uint64_t sent_at;

static void send_usage(const struct usage *usage) {
    if (send(agent, usage, sizeof *usage, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) return;
    sent = *usage;
    sent_at = now_ns();
}

/* In mid-move, so that a neighbour's pages come while the rest of ours go, and so that a long move
 * is not taken for silence. */
static void report_progress(uint64_t fast) {
    bool has_paid = fast < sent.resident && sent.holding > terms.budget;
    bool is_due = has_paid || now_ns() - sent_at >= FIGURES_NS;
    if (agent < 0 || !is_due || sent.serial != terms.serial) return;
    struct usage usage = sent;
    usage.spilled = excess(sent.spilled + sent.resident, fast);
    usage.resident = fast;
    usage.holding = terms.budget + excess(fast, terms.budget);
    send_usage(&usage);
}

void lease_report(void) {
    static uint64_t working, spillable, measured_at;
    if (agent < 0) return;
    const struct account *account = leased->account;
    ovs_counters counters = device_counters(leased);
    uint64_t now = now_ns(), fixed = account->unpaged_bytes + counters.ring_bytes;
    uint64_t cached_slow = leased->spilled_bytes - account->spilled_bytes;
    uint64_t demand = least(most, leased->mapped_bytes - cached_slow + fixed + wanted);
    if (demand != sent.demand || now - measured_at >= HEARTBEAT_NS) {
        working = terms.contested ? working_bytes(leased) + fixed + wanted : demand;
        spillable = counters.slow_bytes - counters.pool_bytes + host_room(leased);
        measured_at = now;
    }
    bool is_gaining = may_refill || terms.promised > terms.budget;
    struct usage usage = {
        .serial = terms.serial,
        .asks = asks,
        .active = is_active,
        .filling = is_held() && account->spilled_bytes && is_gaining,
        .holding = terms.budget + excess(counters.fast_bytes, terms.budget),
        .resident = counters.fast_bytes,
        .demand = demand,
        .working = least(working, demand),
        .fixed = fixed + wanted_fixed,
        .repayable = has_ungated_calls() ? 0 : counters.slow_bytes - cached_slow,
        .spilled = account->spilled_bytes,
        .pinned = counters.slow_bytes,
        .spillable = has_ungated_calls() ? account->spilled_bytes : spillable,
        .traffic = counters.promoted_bytes + counters.demoted_bytes + account->staged_bytes,
        .stall_ns = stall_ns + counters.stall_ns,
        .moving_ns = leased->moving_ns,
    };
    bool has_news = memcmp(&usage, &sent, offsetof(struct usage, spillable));
    bool has_figures = memcmp(&usage.traffic, &sent.traffic, 3 * sizeof usage.traffic) &&
                       now - sent_at >= FIGURES_NS;
    if (has_news || has_figures || now - sent_at >= HEARTBEAT_NS) send_usage(&usage);
}

static void adopt(struct terms new) {
    new.budget = least(new.budget, most);
    new.promised = least(new.promised, most);
    may_refill |= new.budget > terms.budget;
    if (new.budget < device_counters(leased).fast_bytes) may_refill = false;
    if (new.held) hold_set(true);
    terms = new;
    is_mute = false;
    ovs_set_budget(leased->space, leased->account->budget_bytes = terms.budget);
    leased->has_news = true;
}

void lease_forget(void) {
    int fd = atomic_exchange(&agent, -1);
    if (fd >= 0) close(fd);
}

/* Nobody could recall a loan any more. */
static void lose_agent(void) {
    lease_forget();
    uint64_t kept = terms.guaranteed;
    adopt((struct terms){.answered = asks, .budget = kept, .promised = kept, .guaranteed = kept,
                         .host_limit = terms.host_limit,
                         .pinned_by_others = terms.pinned_by_others});
    if (is_hosted(settings.agent))
        say("the daemon is away. Until it is back, this process goes on within %" PRIu64 " MiB.",
            kept / MIB);
    else
        say("the link to the daemon was killed. This process goes on within %" PRIu64 " MiB.",
            kept / MIB);
}

static bool take_terms(void) {
    bool took = false;
    for (struct terms new; agent >= 0; took = true) {
        struct pollfd readable = {agent, POLLIN, 0};
        if (poll(&readable, 1, 0) <= 0) break;
        if (recv(agent, &new, sizeof new, MSG_DONTWAIT) == sizeof new) adopt(new);
        else lose_agent();
    }
    return took;
}

/* --- Asking. --- */

static void ask(void) {
    asks++;
    asked_at = now_ns();
    lease_report();
}

static bool call_agent(void) { return (agent = connect_to(settings.agent, SOCK_SEQPACKET)) >= 0; }

/* A pod may start while the daemon restarts. */
static void await_hosted_agent(void) {
    for (uint64_t start = now_ns(); agent < 0 && !call_agent(); poll(NULL, 0, IDLE_TICK_MS)) {
        if (now_ns() - start < FIRST_PATIENCE_NS) continue;
        lose_agent();
        return;
    }
}

static bool is_answered(void) { return terms.answered >= asks; }

/* Waits while the memory is on its way back from the neighbours. */
static void await_budget(uint64_t bytes, uint64_t patience_ns) {
    if (agent < 0 || is_mute) return;
    ask();
    for (uint64_t heard_at = now_ns(); agent >= 0 && !is_mute;) {
        poll(&(struct pollfd){agent, POLLIN, 0}, 1, IDLE_TICK_MS);
        if (take_terms()) heard_at = now_ns();
        if (is_answered() && terms.budget >= least(bytes, terms.promised)) break;
        is_mute = now_ns() - heard_at > patience_ns;
        lease_report();
    }
    eventfd_write(poke, 1);
}

void lease_ask(struct device *device, uint64_t bytes) {
    if (device != leased) return;
    uint64_t fast = device_counters(device).fast_bytes;
    uint64_t owed_then = lease_owed(device, least(bytes, excess(most, fast)));
    is_active = true;
    host_prepare(device, owed_then - lease_owed(device, 0));
    wanted = bytes;
    await_budget(fast + bytes, PATIENCE_NS);
    wanted = 0;
}

uint64_t lease_secure(struct device *device, uint64_t bytes) {
    if (device != leased) return bytes;
    uint64_t fast = device_counters(device).fast_bytes;
    wanted = wanted_fixed = bytes;
    if (fixed_bytes() + bytes > terms.guaranteed || fast + bytes > terms.budget)
        await_budget(fast + bytes, PATIENCE_NS);
    wanted = wanted_fixed = 0;
    return least(bytes, excess(terms.guaranteed, fixed_bytes()));
}

/* Reading in place would slow the first calls, and delay the moves that end it. */
void lease_wake(void) {
    is_active = true;
    if (agent < 0 || is_mute) return;
    if (leased->account->spilled_bytes) hold_set(true);
    ask();
    eventfd_write(poke, 1);
}

/* --- Keeping to the terms. --- */

/* Returns whether it came closer to them. */
static bool take_step(void) {
    uint64_t start = now_ns(), before = device_counters(leased).fast_bytes;
    /* Terms that lend an idle quota may cross with the news that it is in use after all. */
    uint64_t owes = least(excess(before, terms.budget), excess(before, terms.guaranteed));
    bool is_due = owes || (may_refill && leased->account->spilled_bytes);
    if (!is_due || start < retry_at || any_capture()) return false;
    ovs_status status = owes ? repay(leased, owes) : refill(leased);
    if (device_counters(leased).fast_bytes != before) return true;
    bool is_card_full = fast_room(leased, false) < excess(terms.budget, before);
    if (owes || status || is_card_full) retry_at = now_ns() + 4 * (now_ns() - start) + RETRY_NS;
    else may_refill = false;
    return false;
}

static void keep_terms(void) {
    do {
        take_terms();
        lease_report();
    } while (take_step());
    is_mute |= !is_answered() && now_ns() - asked_at > PATIENCE_NS;
    bool awaits = !is_answered() || terms.promised > terms.budget;
    hold_set(terms.held || (is_held() && awaits && !is_mute && leased->account->spilled_bytes));
}

static void tick(void) {
    static uint64_t ticked_at, looked_at;
    bool was_held = is_held();
    if (agent < 0 && is_hosted(settings.agent) && call_agent()) ask();
    keep_terms();
    uint64_t now = now_ns(), passed = ticked_at ? now - ticked_at : 0;
    ticked_at = now;
    if (is_active && (was_held || is_held())) stall_ns += passed;
    else if (is_active && terms.contested) watch_working_set(passed);
    if (now - looked_at >= BUSY_TICK_MS * MILLISECOND_NS) {
        looked_at = now;
        is_active = still_works();
    }
    announce_spilling();
    lease_report();
}

static void *keep(void *unused) {
    while (enter_unless_exiting()) {
        tick();
        struct pollfd sources[] = {{agent, POLLIN, 0}, {poke, POLLIN, 0}};
        int pause = is_active ? BUSY_TICK_MS : IDLE_TICK_MS;
        leave(CUDA_SUCCESS);
        poll(sources, 2, pause);
        eventfd_read(poke, &(eventfd_t){0});
    }
    hold_set(false); /* the program's destructors may still call the driver */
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
    if (is_leased) poke = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!is_leased || poke < 0 || !(call_agent() || is_hosted(settings.agent))) {
        say("this process uses GPU %d outside any quota: %s.", device->ordinal,
            is_leased ? "its tenant has ended" : "that is not the one that the daemon chose");
        return;
    }
    leased = device;
    most = device->account->budget_bytes;
    ovs_keep_windows(device->space);
    ovs_watch_moves(device->space, report_progress);
    adopt(terms);
    hold_watch();
    await_hosted_agent();
    await_budget(0, FIRST_PATIENCE_NS);
    start_thread(keep);
}
