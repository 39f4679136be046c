/* The two tc programs on the host side of a sandbox's link. They pin its identity, count and cut its traffic,
 * and make sure that nothing passes unless nftables has judged it. docs/architecture.md has the whole path. */

#include <uapi/linux/pkt_cls.h>

#include "layout.h"
#include "packet.h"
#include "neighbours.h"
#include "accounting.h"
#include "activity.h"

#define PACKET_MULTICAST 2
/* Leave the packet to any filters after this one. */
#define PASS TC_ACT_UNSPEC
/* No later filter sees it, so none can redirect it round nftables. */
#define TO_NETFILTER TC_ACT_OK
#define DROP TC_ACT_SHOT

/* Make the packet undeliverable until quotad's table repairs it. Its destination moves into the source field,
 * and gives way to a multicast group that nobody has joined, chosen so that no checksum changes. */
static __always_inline int seal(struct __sk_buff *skb, struct link *link, struct packet *packet, u32 index)
{
	struct address *dead_end = &link->dead_ends[index % ADDRESSES_PER_LINK];
	struct address ipv6[2] = { packet->to, *dead_end };
	u32 ipv4[2] = { packet->to.word[3], dead_end->word[3] };

	/* The node neither forwards nor receives TCP that is typed as multicast, so that seal is enough for the bulk
	 * of traffic, at a third of the cost. A bridge may reset the type, and reassembly may. */
	if (packet->protocol == TCP && !packet->is_fragment && !link->bridge) {
		skb->priority = STAMP_UNJUDGED;
		return bpf_skb_change_type(skb, PACKET_MULTICAST) ? DROP : TO_NETFILTER;
	}
	skb->priority = link->tag + index;
	if (packet->is_ipv6 ? bpf_skb_store_bytes(skb, ETHERNET_LEN + 8, ipv6, sizeof(ipv6), 0) :
			      bpf_skb_store_bytes(skb, ETHERNET_LEN + 12, ipv4, sizeof(ipv4), 0))
		return DROP;
	/* A bridge hands a frame for one of its own ports up to the node, so neighbours are reached only by routing. */
	if (bpf_skb_store_bytes(skb, 0, link->host_mac, 6, 0) || bpf_skb_change_type(skb, PACKET_MULTICAST))
		return DROP;
	return TO_NETFILTER;
}

static __always_inline int answer_sandbox(struct __sk_buff *skb)
{
	skb->priority = STAMP_ANSWER;
	return bpf_redirect(skb->ifindex, 0);
}

/* The way back in resets the priority but keeps the mark, which a sandbox cannot carry across its link. */
static __always_inline int answer_node(struct __sk_buff *skb)
{
	skb->mark = STAMP_ANSWER;
	return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}

int from_sandbox(struct __sk_buff *skb)
{
	u32 ifindex = skb->ifindex;
	struct link *link = links.lookup(&ifindex);
	struct ethernet ethernet;
	struct packet packet = {};

	if (skb->mark == STAMP_ANSWER) {
		skb->mark = 0;
		return PASS;
	}
	if (!link || skb->vlan_present || bpf_skb_load_bytes(skb, 0, &ethernet, ETHERNET_LEN))
		return DROP;
	/* A VMM states the protocol apart from the frame, and the node goes by what is stated. */
	if (skb->protocol != ethernet.type || !same_mac(ethernet.from, link->sandbox_mac))
		return DROP;
	if (ethernet.type == bpf_htons(ETHERTYPE_ARP))
		return answer_arp(skb, link, &ethernet, 1) ? DROP : answer_sandbox(skb);
	if (read_packet(skb, ethernet.type, &packet) || packet.has_options)
		return DROP;
	if (is_solicitation(&packet))
		return answer_solicitation(skb, link, &ethernet, &packet, 1) ? DROP : answer_sandbox(skb);

	int index = index_of(link, &packet.from);
	/* ::ffff:a.b.c.d in an IPv6 header is not the sandbox's IPv4 address. */
	if (index < 0 || (packet.is_ipv6 && !packet.from.word[0]))
		return DROP;

	u64 now = bpf_ktime_get_ns(), length = wire_length(skb, &packet);
	struct account *account = open_account(link, now);
	if (!account || !within_bandwidth(link, SENT, length, now))
		return DROP;

	struct flow_key key = { packet.to, link->tag + index, packet.from_port, packet.to_port, packet.protocol };
	int is_new = !continues_flow(&key, &packet, now);
	if (is_new) {
		if (!spend(link, &account->budgets[CONNECTIONS], 1))
			return DROP;
		remember_flow(&key, now);
	}
	if (!spend(link, &account->budgets[SENT], length))
		return DROP;
	note_outbound(link, &key, is_new, length, now);
	return seal(skb, link, &packet, index);
}

/* A frame that came straight across a bridge has not been judged. Hand it to the node, to be routed back. */
static __always_inline int send_for_judging(struct __sk_buff *skb, struct link *link, struct ethernet *ethernet)
{
	if (!link->bridge || same_mac(ethernet->from, link->bridge_mac) || !same_mac(ethernet->to, link->sandbox_mac))
		return DROP;
	if (bpf_skb_store_bytes(skb, 0, link->bridge_mac, 6, 0))
		return DROP;
	return bpf_redirect(link->bridge, BPF_F_INGRESS);
}

int to_sandbox(struct __sk_buff *skb)
{
	u32 ifindex = skb->ifindex, stamp = skb->priority;
	struct link *link = links.lookup(&ifindex);
	struct ethernet ethernet;
	struct packet packet = {};

	skb->priority = 0;
	if (stamp == STAMP_ANSWER)
		return PASS;
	if (!link || bpf_skb_load_bytes(skb, 0, &ethernet, ETHERNET_LEN))
		return DROP;
	if (ethernet.type == bpf_htons(ETHERTYPE_ARP))
		return answer_arp(skb, link, &ethernet, 0) ? DROP : answer_node(skb);
	if (read_packet(skb, ethernet.type, &packet))
		return DROP;
	if (is_solicitation(&packet))
		return answer_solicitation(skb, link, &ethernet, &packet, 0) ? DROP : answer_node(skb);

	int index = index_of(link, &packet.to);
	if (index < 0)
		return DROP;

	u64 now = bpf_ktime_get_ns(), length = wire_length(skb, &packet);
	/* The node's own bare resets always pass: br_netfilter sends refusals round the hook that stamps, and a
	 * sandbox whose relay was ended by a trip must not wait on it for ever. */
	if ((packet.tcp_flags & RST) && !skb->ingress_ifindex && length == packet.headers_len)
		return PASS;
	if (stamp != STAMP_ASKED && stamp != STAMP_UNASKED)
		return send_for_judging(skb, link, &ethernet);

	struct account *account = open_account(link, now);
	if (!account || !within_bandwidth(link, RECEIVED, length, now))
		return DROP;
	if (stamp == STAMP_ASKED)
		return spend(link, &account->budgets[RECEIVED], length) ? PASS : DROP;

	/* The reply to a caller is not a connection of the sandbox's. */
	struct flow_key key = { packet.from, link->tag + index, packet.to_port, packet.from_port, packet.protocol };
	if (packet.protocol != TCP && !packet.is_later_fragment)
		remember_flow(&key, now);
	return PASS;
}
