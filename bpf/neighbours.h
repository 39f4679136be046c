/* ARP and neighbour discovery never cross a held link. Each side's questions are answered here, so a
 * sandbox can neither poison a neighbour's cache nor use these frames to talk to it.
 *
 * Both functions turn the question into its answer in place, and return 0 if they did. */

#define NEIGHBOUR_SOLICITATION 135
#define NEIGHBOUR_ADVERTISEMENT 136

/* The node answers for everything but the sandbox's own addresses, and the sandbox only for those. */
static __always_inline u8 *mac_that_answers(struct link *link, struct address *target, int sandbox_asks)
{
	int is_own = index_of(link, target) >= 0;

	if (sandbox_asks)
		return is_own ? 0 : link->host_mac;
	return is_own ? link->sandbox_mac : 0;
}

static __always_inline int turn_round(struct __sk_buff *skb, struct ethernet *ethernet, u8 *mac)
{
	__builtin_memcpy(ethernet->to, ethernet->from, 6);
	__builtin_memcpy(ethernet->from, mac, 6);
	return bpf_skb_store_bytes(skb, 0, ethernet, ETHERNET_LEN, 0);
}

static __always_inline int answer_arp(struct __sk_buff *skb, struct link *link, struct ethernet *ethernet,
				      int sandbox_asks)
{
	struct { u16 kinds[3], operation; u8 from_mac[6], from[4], to_mac[6], to[4]; } arp;
	struct address target;
	u32 wanted;

	if (bpf_skb_load_bytes(skb, ETHERNET_LEN, &arp, sizeof(arp)) || arp.operation != bpf_htons(1))
		return -1;
	__builtin_memcpy(&wanted, arp.to, 4);
	set_ipv4(&target, wanted);
	u8 *mac = mac_that_answers(link, &target, sandbox_asks);
	if (!mac)
		return -1;

	arp.operation = bpf_htons(2);
	__builtin_memcpy(arp.to_mac, arp.from_mac, 6);
	__builtin_memcpy(arp.to, arp.from, 4);
	__builtin_memcpy(arp.from_mac, mac, 6);
	__builtin_memcpy(arp.from, &wanted, 4);
	return bpf_skb_store_bytes(skb, ETHERNET_LEN, &arp, sizeof(arp), 0) || turn_round(skb, ethernet, mac);
}

static __always_inline int is_solicitation(struct packet *packet)
{
	return packet->is_ipv6 && packet->protocol == ICMPV6 && packet->icmp_type == NEIGHBOUR_SOLICITATION;
}

static __always_inline int answer_solicitation(struct __sk_buff *skb, struct link *link, struct ethernet *ethernet,
					       struct packet *packet, int sandbox_asks)
{
	struct {
		u16 length; u8 next, hops; struct address from, to;
		u8 type, code; u16 sum; u32 flags; struct address target; u8 option, option_length, mac[6];
	} answer = { .length = bpf_htons(32), .next = ICMPV6, .hops = 255, .type = NEIGHBOUR_ADVERTISEMENT,
		     .option = 2, .option_length = 1 };

	/* A question from :: checks whether an address is free. Silence says that it is. */
	if (!packet->from.word[0])
		return -1;
	if (bpf_skb_load_bytes(skb, ETHERNET_LEN + IPV6_LEN + 8, &answer.target, sizeof(answer.target)))
		return -1;
	u8 *mac = mac_that_answers(link, &answer.target, sandbox_asks);
	if (!mac)
		return -1;

	/* The firewall drops any unsealed packet from a sandbox's address, so the node hears from fe80::7164. */
	struct address link_local = { { bpf_htonl(0xfe800000), 0, 0, bpf_htonl(0x7164) } };
	answer.from = sandbox_asks ? answer.target : link_local;
	answer.to = packet->from;
	answer.flags = bpf_htonl(sandbox_asks ? 0xe0000000 : 0x60000000); /* Router, solicited, override. */
	__builtin_memcpy(answer.mac, mac, 6);
	u32 sum = bpf_csum_diff(0, 0, (void *)&answer.from, sizeof(answer) - 4, bpf_htonl(32 + ICMPV6));
	sum = (sum & 0xffff) + (sum >> 16);
	answer.sum = ~(sum + (sum >> 16));

	return bpf_skb_change_tail(skb, ETHERNET_LEN + 4 + sizeof(answer), 0) ||
	       bpf_skb_store_bytes(skb, ETHERNET_LEN + 4, &answer, sizeof(answer), 0) || turn_round(skb, ethernet, mac);
}
