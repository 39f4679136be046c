/* What the programs share with the daemon. quotad/kernel/layout.py mirrors it field for field; a change to
 * a pinned struct needs a new LAYOUT_VERSION there. The loader defines the capacities, stamps and pin paths. */

#define ADDRESSES_PER_LINK 8

enum { SENT, RECEIVED, CONNECTIONS, BUDGET_COUNT };
enum { REQUESTS, DESTINATIONS, PROCESSES, FILES, COUNTER_COUNT };

/* IPv4 is stored as ::ffff:a.b.c.d. */
struct address {
	u32 word[4];
};

struct budget {
	u64 used;
	u64 limit;
	u64 ring_at;    /* Wake the daemon, once, at this total. */
	u64 stopped_at; /* Zero, or one more than the limit at which a packet did not fit. */
};

/* One for each session. The daemon maps these into its memory, and never writes `used` while a link is live. */
struct account {
	u64 owner;
	u32 cut; /* Zero, or why: it tells the next daemon of a trip that this one died before recording. */
	u32 needs_lease;
	struct budget budgets[BUDGET_COUNT];
};

struct counter {
	u64 count;
	u64 ring_at;
};

/* One for each sandbox: what its signals go by. */
struct activity {
	u64 owner;
	u64 scan_window; /* A destination that has not been dialled for this long is a new one. */
	u64 listing_since;
	u32 listed; /* Entries made in `destinations` since then. */
	u32 account;
	struct counter counters[COUNTER_COUNT];
};

/* One for each host-side link, keyed by its index. */
struct link {
	u64 bytes_per_second; /* Zero: no limit. */
	u64 busy_until[2];    /* Indexed by SENT and RECEIVED. */
	u32 account;
	u32 tag; /* A sealed packet carries this plus the index of its source address. */
	u32 bridge;
	u32 address_count;
	u8 host_mac[6];
	u8 sandbox_mac[6];
	u8 bridge_mac[6];
	u8 padding[2];
	u32 activity;
	struct address addresses[ADDRESSES_PER_LINK];
	struct address dead_ends[ADDRESSES_PER_LINK];
};

struct flow_key {
	struct address remote;
	u32 tag;
	u16 local_port;
	u16 remote_port;
	u32 protocol;
};

struct flow {
	u64 seen_at;
	u64 syns; /* Since the last packet that was not a SYN. */
};

/* Keyed like a flow, with no local port and the link's own tag. */
struct destination {
	u64 dialled_at;
	u64 connections;
	u64 bytes_sent;
};

struct bell {
	u64 at;
	u64 account;
};

BPF_TABLE_PINNED("hash", u32, struct link, links, MAX_LINKS, LINKS_PIN, BPF_F_NO_PREALLOC);
BPF_TABLE_PINNED("array", u32, struct account, accounts, MAX_ACCOUNTS, ACCOUNTS_PIN, BPF_F_MMAPABLE);
BPF_TABLE_PINNED("array", u32, u64, lease, 1, LEASE_PIN, BPF_F_MMAPABLE);
BPF_TABLE_PINNED("lru_hash", struct flow_key, struct flow, flows, MAX_FLOWS, FLOWS_PIN, 0);
BPF_TABLE_PINNED("array", u32, struct activity, activities, MAX_ACCOUNTS, ACTIVITIES_PIN, BPF_F_MMAPABLE);
BPF_TABLE_PINNED("hash", u64, u32, cgroups, MAX_ACCOUNTS, CGROUPS_PIN, 0);
BPF_TABLE_PINNED("lru_hash", struct flow_key, struct destination, destinations, MAX_FLOWS, DESTINATIONS_PIN, 0);
BPF_RINGBUF_OUTPUT(bells, 128);
