/* The counts that signals go by. The daemon is woken once for a batch of events, never for each. */

#define CLONE_A_THREAD 0x10000
#define DEEPEST_CGROUP 24
/* So that one scanner cannot push its neighbours' destinations out of the table. */
#define LISTED_PER_WINDOW 1024

static __always_inline void count(struct activity *activity, struct counter *counter)
{
	if (__sync_fetch_and_add(&counter->count, 1) + 1 >= counter->ring_at) {
		counter->ring_at = ~0ULL;
		ring(activity->account);
	}
}

static __always_inline void note_outbound(struct link *link, struct flow_key *flow, int is_new, u64 length, u64 now)
{
	struct flow_key key = { flow->remote, link->tag, 0, flow->remote_port, flow->protocol };
	u32 index = link->activity;

	if (key.protocol != TCP && key.protocol != UDP)
		key.remote_port = 0;
	struct destination *known = destinations.lookup(&key);
	if (known)
		known->bytes_sent += length;
	if (!is_new)
		return;
	struct activity *activity = activities.lookup(&index);
	if (!activity)
		return;

	count(activity, &activity->counters[REQUESTS]);
	if (!known || (s64)(now - known->dialled_at) > (s64)activity->scan_window)
		count(activity, &activity->counters[DESTINATIONS]);
	if (known) {
		known->dialled_at = now;
		known->connections++;
		return;
	}
	if ((s64)(now - activity->listing_since) > (s64)activity->scan_window) {
		activity->listing_since = now;
		activity->listed = 0;
	}
	if (activity->listed < LISTED_PER_WINDOW) {
		struct destination first = { now, 1, length };
		activity->listed++;
		destinations.update(&key, &first);
	}
}

/* The sandbox that the running task is in, however deep a cgroup it has made for itself. */
static __always_inline struct activity *current_activity(void)
{
#pragma unroll
	for (int level = 1; level <= DEEPEST_CGROUP; level++) {
		u64 id = bpf_get_current_ancestor_cgroup_id(level);
		if (!id)
			break;
		u32 *index = cgroups.lookup(&id);
		if (index)
			return activities.lookup(index);
	}
	return 0;
}

/* On task_newtask. */
int count_process(struct bpf_raw_tracepoint_args *context)
{
	if (context->args[1] & CLONE_A_THREAD)
		return 0;
	struct activity *activity = current_activity();
	if (activity)
		count(activity, &activity->counters[PROCESSES]);
	return 0;
}

/* Local file systems call this once for each new inode of any kind, and once only under an overlay. */
KFUNC_PROBE(security_inode_init_security)
{
	struct activity *activity = current_activity();

	if (activity)
		count(activity, &activity->counters[FILES]);
	return 0;
}
