/* Budgets, the lease and the bandwidth limit. */

#define SECOND 1000000000ULL
#define FLOW_IDLE (120 * SECOND) /* Conntrack's timeout for a UDP stream. */
#define SYN_TRIES 7              /* Linux sends a SYN this many times for one connect(). */
/* Longer than TCP's shortest retransmission timeout, so a sender that was policed can still reach its rate. */
#define BURST (SECOND / 4)

static __always_inline void ring(u32 account)
{
	struct bell bell = { .at = bpf_ktime_get_ns(), .account = account };

	bells.ringbuf_output(&bell, sizeof(bell), 0);
}

/* The session's account, unless its network is cut. */
static __always_inline struct account *open_account(struct link *link, u64 now)
{
	u32 index = link->account, first = 0;
	struct account *account = accounts.lookup(&index);
	u64 *lease_ends = lease.lookup(&first);

	if (!account || !lease_ends || account->cut || (account->needs_lease && now > *lease_ends))
		return 0;
	struct budget *budgets = account->budgets;
	if (budgets[SENT].stopped_at | budgets[RECEIVED].stopped_at | budgets[CONNECTIONS].stopped_at)
		return 0;
	return account;
}

/* Adding first and taking back what did not fit keeps the total exact when several CPUs race for the last byte. */
static __always_inline int spend(struct link *link, struct budget *budget, u64 amount)
{
	u64 limit = budget->limit, total = __sync_fetch_and_add(&budget->used, amount) + amount;

	if (total > limit) {
		__sync_fetch_and_add(&budget->used, -amount);
		budget->stopped_at = limit + 1;
		ring(link->account);
		return 0;
	}
	if (total >= budget->ring_at) {
		budget->ring_at = ~0ULL;
		ring(link->account);
	}
	return 1;
}

static __always_inline int within_bandwidth(struct link *link, int direction, u64 length, u64 now)
{
	u64 rate = link->bytes_per_second, *busy_until = &link->busy_until[direction];

	if (!rate)
		return 1;
	u64 cost = length * SECOND / rate, before = *busy_until;
	if (before < now)
		__sync_val_compare_and_swap(busy_until, before, now);
	if (__sync_fetch_and_add(busy_until, cost) <= now + BURST)
		return 1;
	__sync_fetch_and_add(busy_until, -cost);
	return 0;
}

static __always_inline void remember_flow(struct flow_key *key, u64 now)
{
	struct flow flow = { .seen_at = now, .syns = 1 };

	flows.update(key, &flow);
}

/* Whether an outbound packet belongs to a flow that is already paid for. */
static __always_inline int continues_flow(struct flow_key *key, struct packet *packet, u64 now)
{
	if (packet->is_later_fragment)
		return 1;
	struct flow *flow = flows.lookup(key);

	/* Only a SYN opens a TCP connection, so eviction from the table never charges for one twice. */
	if (packet->protocol == TCP && (packet->tcp_flags & (SYN | ACK)) != SYN) {
		if (flow)
			flows.delete(key);
		return 1;
	}
	if (!flow || (s64)(now - flow->seen_at) > (s64)FLOW_IDLE)
		return 0;
	flow->seen_at = now;
	return packet->protocol != TCP || flow->syns++ < SYN_TRIES;
}
