/* Reading a frame's headers. Only UAPI types are used, so any kernel's headers compile this. */

#define ETHERNET_LEN 14
#define IPV4_LEN 20
#define IPV6_LEN 40
#define ETHERTYPE_IPV4 0x0800
#define ETHERTYPE_ARP 0x0806
#define ETHERTYPE_IPV6 0x86dd

enum { HOP_BY_HOP = 0, ICMP = 1, TCP = 6, UDP = 17, ROUTING = 43, FRAGMENT = 44, AUTH = 51, ICMPV6 = 58, OPTIONS = 60 };
enum { SYN = 0x02, RST = 0x04, ACK = 0x10 };

struct ethernet {
	u8 to[6];
	u8 from[6];
	u16 type;
};

struct packet {
	struct address from;
	struct address to;
	u32 headers_len; /* IP and transport. */
	u16 from_port;
	u16 to_port;
	u8 is_ipv6;
	u8 protocol;
	u8 is_fragment;
	u8 is_later_fragment;
	u8 has_options;
	u8 tcp_flags;
	u8 icmp_type;
};

static __always_inline int same_mac(u8 *a, u8 *b)
{
	u16 *x = (u16 *)a, *y = (u16 *)b;
	return x[0] == y[0] && x[1] == y[1] && x[2] == y[2];
}

static __always_inline void set_ipv4(struct address *address, u32 ipv4)
{
	address->word[0] = address->word[1] = 0;
	address->word[2] = bpf_htonl(0xffff);
	address->word[3] = ipv4;
}

/* Which of the sandbox's addresses this is, or -1. */
static __always_inline int index_of(struct link *link, struct address *address)
{
#pragma unroll
	for (int i = 0; i < ADDRESSES_PER_LINK; i++) {
		u32 *own = link->addresses[i].word, *word = address->word;
		if (i >= link->address_count)
			break;
		if (own[3] == word[3] && own[2] == word[2] && own[1] == word[1] && own[0] == word[0])
			return i;
	}
	return -1;
}

static __always_inline int read_ipv4(struct __sk_buff *skb, struct packet *packet)
{
	struct { u8 version_length, tos; u16 length, id, fragment; u8 ttl, protocol; u16 sum; u32 from, to; } ip;

	if (bpf_skb_load_bytes(skb, ETHERNET_LEN, &ip, sizeof(ip)))
		return -1;
	set_ipv4(&packet->from, ip.from);
	set_ipv4(&packet->to, ip.to);
	packet->protocol = ip.protocol;
	packet->headers_len = (ip.version_length & 0xf) * 4;
	packet->has_options = ip.version_length != 0x45;
	packet->is_fragment = !!(ip.fragment & bpf_htons(0x3fff));
	packet->is_later_fragment = !!(ip.fragment & bpf_htons(0x1fff));
	return 0;
}

static __always_inline int read_ipv6(struct __sk_buff *skb, struct packet *packet)
{
	struct { u32 flow; u16 length; u8 next, hops; struct address from, to; } ip;
	struct { u8 next, reserved; u16 offset; u32 id; } fragment;

	if (bpf_skb_load_bytes(skb, ETHERNET_LEN, &ip, sizeof(ip)))
		return -1;
	packet->from = ip.from;
	packet->to = ip.to;
	packet->is_ipv6 = 1;
	packet->headers_len = IPV6_LEN;
	u8 next = ip.next;
	if (next == FRAGMENT) {
		if (bpf_skb_load_bytes(skb, ETHERNET_LEN + IPV6_LEN, &fragment, sizeof(fragment)))
			return -1;
		next = fragment.next;
		packet->headers_len += sizeof(fragment);
		packet->is_fragment = 1;
		packet->is_later_fragment = !!(fragment.offset & bpf_htons(0xfff8));
	}
	packet->protocol = next;
	packet->has_options = next == HOP_BY_HOP || next == ROUTING || next == FRAGMENT || next == AUTH || next == OPTIONS;
	return 0;
}

/* Fails on a frame that is not IP, or whose transport header is cut short. */
static __always_inline int read_packet(struct __sk_buff *skb, u16 type, struct packet *packet)
{
	struct { u16 from, to; u32 sequence, acknowledged; u8 offset, flags; } tcp;
	union { struct { u16 from, to; } udp; struct { u8 type, code; u16 sum, id, sequence; } icmp; } small;

	if (type == bpf_htons(ETHERTYPE_IPV4) ? read_ipv4(skb, packet) :
	    type == bpf_htons(ETHERTYPE_IPV6) ? read_ipv6(skb, packet) : -1)
		return -1;
	if (packet->is_later_fragment)
		return 0;

	u32 offset = ETHERNET_LEN + packet->headers_len;
	if (packet->protocol == TCP) {
		if (bpf_skb_load_bytes(skb, offset, &tcp, 14))
			return -1;
		packet->from_port = tcp.from;
		packet->to_port = tcp.to;
		packet->tcp_flags = tcp.flags;
		packet->headers_len += (tcp.offset >> 4) * 4;
	} else if (packet->protocol == UDP || packet->protocol == ICMP || packet->protocol == ICMPV6) {
		if (bpf_skb_load_bytes(skb, offset, &small, sizeof(small)))
			return -1;
		packet->headers_len += sizeof(small);
		if (packet->protocol == UDP) {
			packet->from_port = small.udp.from;
			packet->to_port = small.udp.to;
		} else {
			packet->icmp_type = small.icmp.type;
			packet->from_port = packet->to_port = small.icmp.id;
		}
	}
	return 0;
}

/* IP bytes on the wire. One offloaded packet stands for many segments, each with its own headers. */
static __always_inline u64 wire_length(struct __sk_buff *skb, struct packet *packet)
{
	u64 length = skb->len - ETHERNET_LEN, segment = skb->gso_size;

	if (!segment || length <= packet->headers_len)
		return length;
	return length + (length - packet->headers_len - 1) / segment * packet->headers_len;
}
